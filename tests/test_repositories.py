"""Tests fetching models and tokenizers from the hub and from buckets. These tests need no torch."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from huggingface_hub import constants

import jaxcp
from jaxcp._errors import InputError, UnreachableError
from jaxcp.hf.repository import open_repository
from jaxcp.hf.stored import open_stored
from jaxcp.hf.tokenizer import open_tokenizer, tokenizer_in
from tests.stand_in_hub import DROP, SILENCE, go_offline

NAME = "org/tiny"
SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def model_files(value, sharded=False):
    """Returns the files of a Llama whose every weight is `value`, with a tokenizer."""
    layer = "model.layers.0"
    matrices = [f"{layer}.self_attn.{x}_proj" for x in "qkvo"] + [
        f"{layer}.mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head", *matrices], (8, 8))
    shapes |= dict.fromkeys(["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"], (8,))
    tensors = {f"{name}.weight": np.full(shape, value, np.float32) for name, shape in shapes.items()}
    places = {name: f"model{f'-{index % 2}' if sharded else ''}.safetensors" for index, name in enumerate(tensors)}
    files = {
        file: safetensors.numpy.save({name: x for name, x in tensors.items() if places[name] == file})
        for file in sorted(set(places.values()))
    }
    if sharded:
        files["model.safetensors.index.json"] = json.dumps({"weight_map": places})
    vocabulary = {"?": 0, "a": value}
    return files | {
        "config.json": json.dumps({"model_type": "llama", "max_position_embeddings": 16 * value} | SIZES),
        "tokenizer.json": tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?")).to_str(),
        "tokenizer_config.json": "{}",
        "vocab.json": json.dumps(vocabulary),
        "additional_chat_templates/tool_use.jinja": "with tools",
    }


def loaded_value(source, **options):
    weights = jaxcp.hf.load(source, **options).weights()
    (value,) = np.unique(np.concatenate([np.ravel(x) for x in jax.tree.leaves(weights)]))
    return value


def command(*arguments):
    code = [sys.executable, "-c", "from jaxcp.cli import app; app()"]
    return subprocess.run([*code, *arguments], capture_output=True, text=True)


def test_a_revision_chooses_the_config_the_weights_and_the_tokenizer(hub, monkeypatch):
    first = hub.commit(NAME, model_files(1))
    hub.commit(NAME, model_files(2, sharded=True))
    hub.commit(NAME, model_files(3), branch="refs/pr/1")
    for _ in ("online", "offline"):
        assert [loaded_value(NAME, revision=each) for each in (first, None, "refs/pr/1")] == [1, 2, 3]
        assert tokenizer_in(open_repository(NAME, "refs/pr/1")).encode(["a"])[0].tolist() == [3]
        go_offline(monkeypatch)


def test_weights_match_the_config_after_a_new_upload(hub):
    hub.commit(NAME, files := model_files(1))
    repository = open_repository(NAME)
    assert "model.safetensors" not in hub.downloads
    hub.commit(NAME, model_files(2))
    assert repository.fetch(["model.safetensors"])[0].read_bytes() == files["model.safetensors"]


def test_a_revision_that_cannot_be_honoured_is_refused(hub, tmp_path):
    hub.commit(NAME, model_files(1))
    open_repository(NAME)
    with pytest.raises(InputError, match="'org/tiny' has no revision 'v9'"):
        jaxcp.hf.load(NAME, revision="v9")
    with pytest.raises(InputError, match="revision=3 must be the name of a branch"):
        jaxcp.hf.load(NAME, revision=3)
    for path in (tmp_path, "gs://bucket/model"):
        with pytest.raises(InputError, match=r"revision='main' chooses among .* is read as a path"):
            jaxcp.hf.load(path, revision="main")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "'org/gated' is gated; accept its licence"),
        ("org/absent", "the hub has no such model"),
        ("org/forbidden", r"the hub refuses 'org/forbidden' \(HTTP 403"),
        ("no/such/folder", "nor a hub id"),
    ],
)
def test_a_mistake_in_a_hub_id_is_bad_input(hub, name, message):
    hub.commit("org/gated", model_files(1))
    hub.gated.add("org/gated")
    hub.fault = lambda path: 403 if "forbidden" in path else None
    with pytest.raises(InputError, match=message):
        jaxcp.hf.load(name)


@pytest.mark.parametrize(
    ("fault", "where"),
    [(503, ""), (429, ""), (DROP, ""), (SILENCE, ""), (500, "/tree/"), (502, ".safetensors"), (DROP, ".safetensors")],
)
def test_a_hub_that_does_not_answer_is_a_passing_fault(hub, monkeypatch, fault, where):
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2 if fault == SILENCE else 60)
    hub.commit(NAME, model_files(1))
    hub.fault = lambda path: fault if where in path else None
    with pytest.raises(UnreachableError, match="cannot be fetched from the hub") as caught:
        jaxcp.hf.load(NAME)
    assert isinstance(caught.value, ValueError)
    hub.fault = None
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
    assert loaded_value(NAME) == 1
    hub.fault = lambda path: 503
    with pytest.warns(UserWarning, match=r"does not give 'org/tiny' \(HTTP 503.* is read from the cache"):
        assert loaded_value(NAME) == 1


@pytest.mark.slow
def test_the_exit_code_tells_a_passing_fault_from_a_mistake(hub, tmp_path):
    hub.commit(NAME, model_files(1))
    hub.commit(NAME, model_files(2), branch="v2")
    hub.commit("org/texts", {"a.txt": "a"}, "dataset")
    hub.fault = lambda path: 503 if "org/down" in path else None
    train = "train", "--config", "configs/llama_cp4.yaml", f"output_dir={tmp_path / 'run'}"
    (tmp_path / "a.txt").write_text("some text")
    down = command(*train, "model.source=org/down", f"data.files={tmp_path / 'a.txt'}")
    assert (down.returncode, "cannot be fetched from the hub" in down.stderr) == (75, True), down.stderr
    wrong = command(*train, f"model.source={NAME}", "model.revision=v3", "data.files=hf://datasets/org/texts")
    assert (wrong.returncode, "has no revision 'v3'" in wrong.stderr) == (2, True), wrong.stderr


def test_a_cache_that_cannot_be_written_is_no_passing_fault(hub, tmp_path):
    hub.commit(NAME, model_files(1))
    (tmp_path / "hub").write_text("a file in the way")
    with pytest.raises(InputError, match=r"cannot be saved in .*; make room, or set HF_HOME"):
        jaxcp.hf.load(NAME)


@pytest.fixture(params=["with the list of files", "without"])
def cache_only(request, hub, monkeypatch):
    """Fills the cache as `hf download --include` does, or one file at a time as transformers does."""

    def fill(*names):
        hub.commit(NAME, model_files(1) | {"generation_config.json": "{}"})
        if request.param == "without":
            for name in names:
                huggingface_hub.hf_hub_download(NAME, name)
        else:
            huggingface_hub.snapshot_download(NAME, allow_patterns=list(names))
        go_offline(monkeypatch)

    return fill


ESSENTIALS = "config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
ESSENTIALS += ("additional_chat_templates/tool_use.jinja",)


@pytest.mark.filterwarnings("error::UserWarning")
def test_offline_a_cache_without_the_optional_files_loads(cache_only):
    cache_only(*ESSENTIALS)
    assert loaded_value(NAME) == 1
    assert open_tokenizer(NAME).encode(["a"])[0].tolist() == [1]


@pytest.mark.parametrize("absent", ESSENTIALS[:-1])
def test_offline_a_file_that_is_needed_is_named(cache_only, absent):
    cache_only(*(name for name in ESSENTIALS if name != absent))
    with pytest.raises(InputError, match=f"lacks {absent} of 'org/tiny', which HF_HUB_OFFLINE keeps from being"):
        jaxcp.hf.load(NAME)
        open_stored(NAME).description()
        open_tokenizer(NAME)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("adapter_config.json", "{}", "holds an adapter beside its model"),
        ("hf_quant_config.json", '{"quantization": {"quant_algo": "NVFP4"}}', "quant_algo='NVFP4'"),
    ],
)
def test_a_file_that_changes_the_model_is_fetched_too(hub, gcs, name, content, message):
    files = model_files(1) | {name: content}
    hub.commit(NAME, files)
    for each in files:
        gcs.write(f"model/{each}", files[each])
    for source in (NAME, gcs / "model"):
        with pytest.raises(InputError, match=message):
            jaxcp.hf.load(source)


@pytest.mark.parametrize("cache_only", ["with the list of files"], indirect=True)
def test_offline_no_setting_or_template_is_left_out_in_silence(cache_only):
    cache_only("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    repository = open_repository(NAME)
    with pytest.raises(InputError, match=r"lacks additional_chat_templates/tool_use\.jinja"):
        tokenizer_in(repository)
    with pytest.raises(InputError, match=r"lacks the files of 'org/other', which HF_HUB_OFFLINE"):
        open_repository("org/other")


@pytest.mark.parametrize("store", ["gcs", "s3"])
def test_a_model_in_a_bucket_is_copied_once_for_each_version(request, store, tmp_path, monkeypatch):
    bucket = request.getfixturevalue(store)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name, content in model_files(1, sharded=True).items():
        bucket.write(f"my model/{name}", content)
    tokenizer = open_tokenizer(bucket / "my model/")
    assert (tokenizer.encode(["a"])[0].tolist(), tokenizer.chat_templates) == ([1], {"tool_use": "with tools"})
    assert not list(tmp_path.rglob("*.safetensors"))
    assert loaded_value(bucket / "my model") == 1

    bucket.fault = lambda method, path: 403 if ".json" in path or ".safetensors" in path else None
    assert loaded_value(bucket / "my model") == 1
    bucket.fault = None
    for name in ("model-0.safetensors", "model-1.safetensors"):
        bucket.write(f"my model/{name}", model_files(2, sharded=True)[name])
    assert loaded_value(bucket / "my model") == 2


def test_weights_that_change_after_their_config_was_read_are_not_kept(gcs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name, content in model_files(1).items():
        gcs.write(f"model/{name}", content)
    repository = open_repository(gcs / "model")
    gcs.write("model/model.safetensors", model_files(2)["model.safetensors"])
    with pytest.raises(InputError, match=r"model\.safetensors' changed while it was read"):
        repository.fetch(["model.safetensors"])
    assert not list(tmp_path.rglob("*.safetensors"))

    for url in (gcs / "modle", gcs / "model/config.json"):
        with pytest.raises(InputError, match="is no folder with a model's or a tokenizer's files; check the URL"):
            jaxcp.hf.load(url)
    with pytest.raises(InputError, match=r"the bucket of .* does not exist"):
        jaxcp.hf.load("gs://no-such-bucket/model")
    shutil.rmtree(tmp_path / "jaxcp")
    (tmp_path / "jaxcp").write_text("a file in the way")
    with pytest.raises(InputError, match=r"cannot be copied to .*; make room"):
        jaxcp.hf.load(gcs / "model")
