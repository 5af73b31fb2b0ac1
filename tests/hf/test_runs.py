"""Takes a Hugging Face folder through the trainer, and exports it again."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxcp
from jaxcp._errors import InputError, RunError
from jaxcp.hf import export as writing
from jaxcp.hf.export import new_export
from jaxcp.runs.checksums import checksum
from jaxcp.runs.export import export
from jaxcp.runs.source import open_source
from jaxcp.runs.streaming import on_disk
from tests.hf.helpers import (
    EXTEND_CONTEXT,
    LLAMA3,
    TEXT,
    VARIANTS,
    YARN,
    from_folder,
    logits_of,
    run_command,
    run_python,
    succeed,
    tiny_model,
    tiny_tokenizer,
    train,
)
from tests.post_training.helpers import saved_model, write
from tests.post_training.helpers import train as train_here
from tests.training.helpers import batches_of, column, read_metrics


def loss_in_transformers(model, documents, length, step):
    """Returns transformers' loss on the trainer's batch at that step. Each row must hold one document."""
    batch = batches_of(documents, length, 2).read(step)
    logits = torch.tensor(logits_of(model, batch.tokens)).flatten(0, 1)
    return torch.nn.functional.cross_entropy(
        logits, torch.tensor(batch.targets).flatten().long(), ignore_index=-1
    ).item()


def book_in(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [np.int32([*tokenizer(TEXT).input_ids, tokenizer.eos_token_id])]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def exported(extended):
    folder, _ = extended
    assert "exported run at step 2" in succeed("export", "run", "step 2", "--step", "2", cwd=folder)
    return folder / "step 2"


def test_a_run_starts_from_the_sources_weights_and_tokenizer_with_the_new_rope(extended):
    folder, output = extended
    assert "strategy: halo for sliding_attention" in output
    assert "tokens:   the tokenizer of base" in output
    config = transformers.AutoConfig.from_pretrained(folder / "base")
    config.rope_parameters["full_attention"] |= YARN | {"original_max_position_embeddings": 32}
    expected = loss_in_transformers(from_folder(folder / "base", config=config), book_in(folder / "base"), 64, step=1)
    assert read_metrics(folder / "run")[0]["loss"] == pytest.approx(expected, abs=1e-4)


def test_in_transformers_an_export_has_the_trainers_next_loss(extended, exported):
    losses = column(read_metrics(extended[0] / "run"), "loss")
    assert loss_in_transformers(from_folder(exported), book_in(exported), 64, step=3) == pytest.approx(
        losses[2], abs=1e-4
    )
    assert abs(losses[2] - losses[0]) > 0.1


def test_an_export_has_all_of_its_source_and_the_new_length(exported):
    config, tokenizer = (
        json.loads((exported / "config.json").read_text()),
        transformers.AutoTokenizer.from_pretrained(exported),
    )
    generation = transformers.GenerationConfig.from_pretrained(exported)
    assert config["max_position_embeddings"] == tokenizer.model_max_length == generation.max_length == 64
    assert (config["note"], generation.temperature) == ("a key of the source's own", 0.5)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "user: hi"
    assert len({path.stat().st_mode for path in exported.iterdir()}) == 1


def test_shards_in_a_chosen_type(extended, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 300_000)
    export(str(extended[0] / "run"), str(tmp_path), step=2, dtype="bfloat16")
    assert len([*tmp_path.glob("model-0000?-of-0000?.safetensors")]) > 2
    expected = from_folder(exported).to(torch.bfloat16).state_dict()
    torch.testing.assert_close(from_folder(tmp_path).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_an_export_holds_one_shard_at_a_time(tmp_path, monkeypatch):
    """NumPy reports its arrays to `tracemalloc`."""
    monkeypatch.setattr(writing, "SHARD_BYTES", 2**21)
    model = saved_model(tmp_path, hidden_size=128, intermediate_size=2048, num_hidden_layers=8)
    write(tmp_path / "data.jsonl", [{"input_ids": [5, 6, 7]}] * 2)
    train_here(tmp_path, "train.steps=1", "data.seq_len=8", "parallel.context=4", "optimizer.learning_rate=0")
    export(str(tmp_path / "run"), str(tmp_path / "first"))  # this imports what an export needs
    tracemalloc.start()
    export(str(tmp_path / "run"), str(tmp_path / "out"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * model.num_parameters() / 4
    torch.testing.assert_close(from_folder(tmp_path / "out").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_shard_keeps_an_array_that_is_not_contiguous(tmp_path):
    array = np.arange(24, dtype=np.float32).reshape(4, 6)
    arrays = {"transposed": array.T, "strided": array[:, ::2]}
    for dtype in ("float32", "bfloat16"):
        writing.write_shard(tmp_path / dtype, arrays.items(), dtype)
        expected = {name: torch.tensor(x, dtype=getattr(torch, dtype)) for name, x in arrays.items()}
        torch.testing.assert_close(safetensors.torch.load_file(tmp_path / dtype), expected, rtol=0, atol=0)
    with pytest.raises(OSError, match="Error while serializing"):
        (tmp_path / "folder").mkdir()
        writing.write_shard(tmp_path / "folder", arrays.items(), "float32")


def test_equal_weights_give_equal_files(tmp_path):
    for number in range(20):
        writing.write_shard(tmp_path / str(number), [("a", np.ones(1))], "float32")
    assert len(set(contents(tmp_path).values())) == 1


def test_an_export_needs_no_room_for_a_second_copy(extended, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.warns(UserWarning, match="the weights are held in .* of memory"):
        export(str(extended[0] / "run" / ".." / "run"), str(tmp_path), step=2)
    assert contents(tmp_path) == contents(exported)


def test_a_run_may_be_named_by_way_of_a_parent_folder(extended, exported, tmp_path):
    export(str(extended[0] / "run" / ".." / "run"), str(tmp_path), step=2)
    assert contents(tmp_path) == contents(exported)


def test_a_fault_of_the_temporary_file_is_not_blamed_on_the_checkpoint(extended, tmp_path, monkeypatch):
    def no_mapping(*_):
        raise OSError(19, "No such device")

    monkeypatch.setattr(np, "memmap", no_mapping)
    with pytest.raises(RunError, match="a temporary file beside the export cannot be mapped"):
        export(str(extended[0] / "run"), str(tmp_path))


def test_an_export_overwrites_only_an_export_and_only_when_asked(extended, exported, tmp_path):
    run, folder = str(extended[0] / "run"), shutil.copytree(exported, tmp_path / "out")
    (folder / "notes.md").write_text("mine")
    before = contents(folder)
    with pytest.raises(InputError, match="is not empty; choose a new folder, or pass --overwrite"):
        export(run, str(folder))
    with pytest.raises(InputError, match=r"holds notes\.md, which is no part of an export"):
        export(run, str(folder), overwrite=True)
    with pytest.raises(InputError, match="is a part of the run"):
        export(run, f"{run}/model", overwrite=True)
    assert contents(folder) == before
    (folder / "notes.md").unlink()
    assert export(run, str(folder), overwrite=True).endswith("at step 4")
    assert contents(folder).keys() == contents(exported).keys()
    assert contents(folder) != contents(exported)


def test_overwriting_spares_weights_that_jaxcp_did_not_write(extended, exported, tmp_path):
    nested = shutil.copytree(exported, tmp_path / "nested")
    shutil.copytree(exported, nested / "model_backup", ignore=shutil.ignore_patterns("*.json", "*.jinja"))
    for folder in (nested, shutil.copytree(extended[0] / "base", tmp_path / "released")):
        with pytest.raises(InputError, match="which is no part of an export"):
            export(str(extended[0] / "run"), str(folder), overwrite=True)


def test_a_failed_export_leaves_what_was_there(extended, exported, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "_converted", fill_the_disk)
    shutil.copytree(exported, tmp_path / "old")
    for name in ("old", "new"):
        with pytest.raises(RunError, match="No space left on device"):
            export(str(extended[0] / "run"), str(tmp_path / name), overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert contents(tmp_path / "old") == contents(exported)


def test_a_disk_that_fills_under_the_temporary_file_gives_one_message(extended, tmp_path, monkeypatch):
    """Every write to /dev/full fails as it does on a full disk."""
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(RunError, match=r"failed \(.*No space left on device\).* Make room"):
        export(str(extended[0] / "run"), str(tmp_path / "out"))
    assert not any(tmp_path.iterdir())


STOPPED_MIDWAY = """
import os, signal, sys
from jaxcp.cli import app
from jaxcp.hf import export
number = getattr(signal, sys.argv.pop())
export._converted = lambda *_: os.kill(os.getpid(), number)
app()
"""


@pytest.mark.slow
def test_a_signal_ends_an_export_with_one_line_and_nothing_left(extended, tmp_path):
    result = run_python(STOPPED_MIDWAY, "export", extended[0] / "run", tmp_path / "out", "SIGTERM")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert result.stderr.splitlines()[-1].startswith("error: a signal stopped the export")
    assert not any(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_the_next_export_deletes_what_a_killed_one_left(extended, tmp_path):
    run_python(STOPPED_MIDWAY, "export", extended[0] / "run", tmp_path / "out", "SIGKILL")
    assert [path.name[:8] for path in tmp_path.iterdir()] == [".partial"]
    export(str(extended[0] / "run"), str(tmp_path / "out"))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_export_deletes_only_scratch_folders_that_no_export_is_using(tmp_path):
    with new_export(str(tmp_path / "out"), overwrite=False) as first:
        dead = shutil.copytree(first.parent, tmp_path / ".partial-out-dead")
        with new_export(str(tmp_path / "out"), overwrite=False):
            assert (first.exists(), dead.exists()) == (True, False)


def test_an_array_on_disk_is_put_together_from_its_chunks(tmp_path):
    array = np.arange(3 * 5 * 7, dtype=np.float32).reshape(3, 5, 7)
    with on_disk(array, tmp_path, "float32") as stored:
        for place in product([slice(2, 3), slice(0, 2)], [slice(0, 5)], [slice(0, 4), slice(4, 7)]):
            stored[place] = array[place]
        for index in ((), (1,), (2, 4)):
            np.testing.assert_array_equal(stored[index], array[index])
        assert checksum({"x": stored}) == checksum({"x": jax.numpy.asarray(array)})


@pytest.mark.parametrize(
    ("run", "step", "message"),
    [("run", 3, r"has no checkpoint of step 3; use one of \[2, 4\]"), ("base", None, "base' is not a run")],
)
def test_what_cannot_be_exported_is_named(extended, tmp_path, run, step, message):
    with pytest.raises(InputError, match=message):
        export(str(extended[0] / run), str(tmp_path / "out"), step)
    assert not any(tmp_path.iterdir())


def test_a_weight_too_large_for_its_type_is_refused():
    with pytest.raises(InputError, match=r"w reaches 7e\+04, which float16 cannot hold"):
        writing._converted("w", np.float32([1, -70_000]), "float16")


@pytest.mark.slow
def test_a_resume_needs_no_source_and_refuses_another(extended, tmp_path):
    shutil.copytree(extended[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("base", "4"))
    assert "resuming from step 2\n" in train(tmp_path)
    assert column(read_metrics(tmp_path / "run"), "loss") == column(read_metrics(extended[0] / "run"), "loss")
    refused = run_command(*EXTEND_CONTEXT, "model.source=other", "model.rope_scaling.factor=4", cwd=tmp_path).stderr
    assert (
        "holds another run: model.source='other' (was 'base'), model.rope_scaling={'rope_type': 'yarn', 'factor': 4"
        in refused
    )


@pytest.mark.slow
def test_a_new_stage_starts_from_a_runs_weights(extended, tmp_path):
    folder, _ = extended
    train(
        folder,
        "model={source: run, rope_scaling: null}",
        f"output_dir={tmp_path}/next",
        "parallel={data: 1, context: 3}",
    )
    export(str(folder / "run"), str(tmp_path / "first"))
    expected = loss_in_transformers(from_folder(tmp_path / "first"), book_in(tmp_path / "first"), 64, step=1)
    assert read_metrics(tmp_path / "next")[0]["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_round_trip_through_a_run_that_learns_nothing_is_bit_exact(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    tiny_model("gemma2").to(torch.bfloat16).save_pretrained(tmp_path / "base")
    assert "bytes, since base has no tokenizer" in train(
        tmp_path, "model.rope_scaling=null", "optimizer.learning_rate=0"
    )
    export(str(tmp_path / "run"), str(tmp_path / "out"), dtype="bfloat16")
    tensors = (safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("base", "out"))
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", pytest.param("gemma", marks=pytest.mark.exhaustive)])
def test_a_model_trained_from_scratch_exports_with_a_tokenizer_of_bytes(tmp_path, family):
    (tmp_path / "book.txt").write_text(TEXT)
    short = "output_dir=run", "data={files: book.txt, seq_len: 300}", "train.steps=3", "checkpoint.every=2"
    succeed("train", "--config", f"configs/{family}_cp2.yaml", *short, cwd=tmp_path)
    export(str(tmp_path / "run"), str(tmp_path / "out"), step=2)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), " Ça va? <0x41>\n日本語 . "
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode(tokenizer(text).input_ids) == text
    expected = loss_in_transformers(from_folder(tmp_path / "out"), [TEXT.encode()], 300, step=3)
    assert read_metrics(tmp_path / "run")[2]["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.exhaustive
def test_a_tokenizer_that_transformers_would_replace_is_pointed_out(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    tiny_model("qwen2").save_pretrained(tmp_path / "base")
    train(tmp_path, "train.steps=1", "parallel={data: 1, context: 1}")
    with pytest.warns(UserWarning, match="load it with PreTrainedTokenizerFast"):
        export(str(tmp_path / "run"), str(tmp_path / "out"))
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")("12").input_ids == [*b"12"]
    output = succeed("compare", "run", "out", "--prompt", "12 and 12", cwd=tmp_path, with_torch=True)
    assert "AutoTokenizer cuts the first text into other tokens" in output


@pytest.mark.slow
def test_a_tokenizer_with_more_ids_than_the_model_is_refused(extended, tmp_path):
    overrides = "model.source=models/llama_tiny.yaml", "data.tokenizer=base", f"output_dir={tmp_path}/run"
    result = run_command(*EXTEND_CONTEXT, *overrides, cwd=extended[0])
    assert (result.returncode, "but the model has vocab_size=256" in result.stderr) == (2, True), result.stderr
    assert not any(tmp_path.iterdir())


IN_VERSION_4 = """
import json, pathlib, sys, numpy, torch, transformers
assert transformers.__version__.startswith("4.")
for folder in pathlib.Path(sys.argv[1]).iterdir():
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[2], return_tensors="pt").input_ids
    numpy.savez(folder / "seen", ids=ids, logits=model(ids).logits.detach())
"""


@pytest.mark.slow
def test_exports_mean_the_same_in_transformers_4(tmp_path):
    """Installs transformers 4 into a folder of its own."""
    packages, text = tmp_path / "packages", TEXT[:120]
    wanted = "transformers>=4.57,<5", "huggingface_hub<1", "tokenizers>=0.22,<0.23"
    for arguments in (("--no-deps", *wanted), ("requests",)):
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", packages, *arguments], check=True)

    # Version 4 lacks three families, always clamps gpt-oss's experts at 7, and takes only one scaling for Llama 4.
    variants = {name: {} for name in VARIANTS if not name.startswith(("ministral3", "gemma4", "qwen3_5"))}
    variants |= {"gpt_oss": {"swiglu_limit": 7.0}, "llama4": {"rope_scaling": LLAMA3}}
    for variant, changes in variants.items():
        (model := tiny_model(variant, **changes)).save_pretrained(tmp_path / variant)
        tiny_tokenizer().save_pretrained(tmp_path / variant)
        source, folder = open_source(str(tmp_path / variant)), tmp_path / "exports" / variant
        folder.mkdir(parents=True)
        source.description.write(folder, source.tokenizer())
        writing.write_weights(folder, source.architecture, jaxcp.hf.from_torch(model).weights(), "float32")

    result = run_python(IN_VERSION_4, tmp_path / "exports", text, env=os.environ | {"PYTHONPATH": str(packages)})
    assert result.returncode == 0, result.stderr
    for variant, changes in variants.items():
        seen = np.load(tmp_path / "exports" / variant / "seen.npz")
        assert seen["ids"][0].tolist() == tiny_tokenizer()(text).input_ids
        tolerance = 1e-4 if variant == "qwen3_next" else 1e-5  # the versions solve the delta rule in different ways
        for model in (tiny_model(variant, **changes), from_folder(tmp_path / "exports" / variant)):
            np.testing.assert_allclose(seen["logits"], logits_of(model, seen["ids"]), atol=tolerance, err_msg=variant)
