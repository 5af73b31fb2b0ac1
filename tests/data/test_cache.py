import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

from jaxcp._errors import InputError
from jaxcp.data import cache, preparation
from jaxcp.data.config import Reading
from jaxcp.data.fields import Origin
from jaxcp.hf.tokenizer import Bytes, open_tokenizer
from tests.data.helpers import dataset, documents, texts, write_lines


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_lines(tmp_path / "a.jsonl", {"text": "one", "other": "uno"}, {"text": "two", "other": "dos"})


@pytest.fixture
def made(monkeypatch):
    """Collects the cache folders that get filled."""
    folders, fill = [], cache._fill
    monkeypatch.setattr(cache, "_fill", lambda folder, *rest: (folders.append(folder), fill(folder, *rest)))
    return folders


def test_files_are_tokenised_once_for_their_content_and_tokenizer(tmp_path, made):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(texts, ["a.jsonl"] * 3)) == [["one", "two"]] * 3
    shutil.move("a.jsonl", "b.jsonl")
    data = dataset("b.jsonl", seq_len=2, packing="concatenate")
    assert (len(made), data.training[0].origin(1)) == (1, "'b.jsonl', line 2")
    assert texts("b.jsonl", column="other") == ["uno", "dos"]
    dataset("b.jsonl", Bytes(chat_templates={"default": "another"}))
    dataset("b.jsonl", cache_dir="else where")
    assert [folder.relative_to(tmp_path).parts[0] for folder in made] == ["jaxcp"] * 3 + ["else where"]


def test_an_edit_is_noticed_though_it_keeps_the_size_and_the_date(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_CLOCK_TICK_NS", -1)
    path, before = tmp_path / "a.jsonl", (tmp_path / "a.jsonl").stat()
    assert texts(path) == texts(path) == ["one", "two"]  # the second start checks the new entry's arrays
    with monkeypatch.context() as patch:
        patch.setattr(cache.hashlib, "file_digest", None)  # an untouched file is not read again
        assert texts(path) == ["one", "two"]
    time.sleep(0.05)
    path.write_text(path.read_text().replace("one", "won"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(path) == ["won", "two"]


def test_the_result_does_not_depend_on_the_number_of_cores(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "ids.jsonl", *({"input_ids": [n % 7, n % 50, 1]} for n in range(100)))
    whole = dataset(path).training[0]
    monkeypatch.setattr(preparation, "_CHARACTERS_PER_BATCH", 700)
    in_parts = dataset(path, cache_dir="other").training[0]
    assert in_parts.cache.summary == whole.cache.summary
    assert all(map(np.array_equal, in_parts.cache.corpus, whole.cache.corpus))


def test_records_in_memory_give_the_corpus_of_their_file(tmp_path):
    records = [{"text": "one"}, {"prompt": "two", "completion": "three"}, {"input_ids": [4, 5]}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    expected = dataset(tmp_path / "a.json").training[0].cache.corpus
    stream = ((Origin(0, 1, number), record) for number, record in enumerate(records, 1))
    (corpus,) = preparation.Preparation(Bytes(), Reading(), {}, preparation.Extras()).parts(stream, str)
    assert all(map(np.array_equal, corpus, expected))


def test_a_failure_leaves_no_cache(tmp_path, monkeypatch):
    (tmp_path / "bad.jsonl").write_text('"fine"\n{')
    with pytest.raises(InputError, match="line 2"):
        dataset("bad.jsonl")
    fill = cache._fill
    monkeypatch.setattr(cache, "_fill", lambda *given: (fill(*given), write_lines(tmp_path / "a.jsonl", "grown")))
    with pytest.raises(InputError, match=r"a\.jsonl' changed while it was read"):
        dataset("a.jsonl")
    assert not [path for path in (tmp_path / "jaxcp").glob("*/") if path.name != "digests"]


def test_what_a_kill_left_and_a_damaged_cache_are_made_again(capsys):
    folder = dataset("a.jsonl").training[0].cache.folder
    partial = shutil.copytree(folder, folder.with_name(f".partial-{folder.name}-killed"))
    os.truncate(folder / "tokens.bin", 8)
    assert texts("a.jsonl") == ["one", "two"]
    assert "is damaged, so it is made again" in capsys.readouterr().out
    assert not partial.exists()


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin"])
def test_damage_of_the_same_size_is_noticed(capsys, monkeypatch, name):
    monkeypatch.setattr(cache, "_CLOCK_TICK_NS", -1)
    path = dataset("a.jsonl").training[0].cache.folder / name
    assert texts("a.jsonl") == ["one", "two"]
    time.sleep(0.05)
    path.write_bytes(bytes(path.stat().st_size))
    assert texts("a.jsonl") == ["one", "two"]
    assert "is damaged, so it is made again" in capsys.readouterr().out


def test_format_1_opens_and_a_newer_one_is_left_alone(tmp_path, made):
    (folder := tmp_path / "jaxcp/1c38ab2b7d4e6a57c47aa0a7fe488f28").mkdir(parents=True)
    np.array([~1, 2, ~3, 4, 5], "<i4").tofile(folder / "tokens.bin")
    np.array([[2, 1, 0, 1, 1], [5, 2, 0, 2, 2]], "<i8").tofile(folder / "documents.bin")
    summary = {"tokens": 5, "documents": 2, "largest_token": [5, 1], "forms": {"text": 2}, "notes": {}}
    summary["digest"] = "86089e7d9738c3ffbf6aec2ae8070b55ae3aabfebe5ed922c8f2ccafe7801e2b"
    (folder / "summary.json").write_text(json.dumps(summary | {"format": 1, "unread": []}))
    assert documents(dataset("a.jsonl")) == [([1, 2], [False, True]), ([3, 4, 5], [False, True, True])]
    (folder / "summary.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="has cache format 2, but this jaxcp reads 1; upgrade"):
        dataset("a.jsonl")
    assert not made


@pytest.mark.parametrize(
    ("record", "is_reused"),
    [
        ({"text": "a <s> b"}, True),
        ({"text": "<s>a"}, False),
        ({"text": "a</s>\n"}, False),
        ({"text": "a b", "image": 1}, False),
    ],
)
def test_an_entry_of_earlier_rules_is_used_only_if_the_present_ones_agree(tmp_path, made, record, is_reused):
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(["a b"], special_tokens=["</s>", "<s>"], show_progress=False)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.save("tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    tokenizer = open_tokenizer(str(tmp_path))
    path = write_lines(tmp_path / "b.jsonl", record)
    entry = dataset(path, tokenizer, parse_special_tokens=False, ignore_columns="image").training[0].cache
    # The rules of commit 7e9f2e5 gave these tokens by default, under this key, and with no `samples.bin`.
    key = cache.key_of(["jsonl"], entry.file_digests, None, False, tokenizer.behaviour, {}, 2)
    (earlier := entry.folder.rename(entry.folder.with_name(key))).joinpath("samples.bin").unlink()
    summary = entry.summary | {"checksums": entry.summary["checksums"][:2], "unread": sorted(record.keys() - {"text"})}
    (earlier / "summary.json").write_text(json.dumps(summary))
    if is_reused:
        assert dataset(path, tokenizer).training[0].cache.folder == earlier
    else:
        with pytest.raises(InputError, match="line 1"):
            dataset(path, tokenizer)


def test_a_cache_that_cannot_be_written_is_named():
    with pytest.raises(InputError, match=r"the cache 'a\.jsonl/cache' cannot be written .* set data\.cache_dir"):
        dataset("a.jsonl", cache_dir="a.jsonl/cache")


@pytest.mark.slow
def test_a_full_disk_is_named(tmp_path):
    (tmp_path / "book.txt").write_text("many words " * 100_000)
    command = [sys.executable, "-c", "from jaxcp.cli import app; app()", "data", "prepare", "data.files=book.txt"]
    limited = ["bash", "-c", 'ulimit -f 1000 && exec "$@" --config configs/llama_cp4.yaml', "bash", *command]
    result = subprocess.run(limited, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "failed (File too large); make room" in result.stderr
