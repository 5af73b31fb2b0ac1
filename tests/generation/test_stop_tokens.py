"""Tests which tokens a model takes for its own stop tokens."""

import copy
import json
import shutil

import jax
import pytest
import tokenizers
import transformers
from flax import nnx

import jaxcp
from jaxcp.hf.tokenizer import Bytes, open_tokenizer
from jaxcp.runs.source import open_source
from tests.hf.helpers import edit_json, from_folder, tiny_config, tiny_model, tiny_tokenizer


@pytest.fixture
def folder(tmp_path):
    """The tokenizer ends a text with 1, the generation config with 2 and 3, and the config with 4."""
    model = tiny_model(eos_token_id=4, num_hidden_layers=1)
    model.generation_config.eos_token_id = [2, 3]
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_all_files_count_in_a_folder_on_the_hub_and_in_a_bucket(folder, hub, gcs):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.commit("org/tiny", files)
    for name, content in files.items():
        gcs.write(f"model/{name}", content)
    for source in (folder, "org/tiny", gcs / "model"):
        assert copy.deepcopy(jaxcp.hf.load(source)).stop_tokens == (1, 2, 3, 4)


def test_they_survive_new_weights_saving_and_torch(folder, tmp_path):
    model = jaxcp.hf.load(folder, lora={"rank": 2})
    model = model.with_weights(model.trained_weights())
    for name, source in {"alone": None, "with_source": folder}.items():
        jaxcp.hf.save(model, tmp_path / name, source=source)
        assert jaxcp.hf.load(tmp_path / name).stop_tokens == (1, 2, 3, 4)
        assert sorted(from_folder(tmp_path / name).generation_config.eos_token_id) == [1, 2, 3, 4]
    converted = jaxcp.hf.to_torch(model)
    assert converted.generation_config.eos_token_id == [1, 2, 3, 4]
    assert jaxcp.hf.from_torch(converted).stop_tokens == (1, 2, 3, 4)
    assert jaxcp.hf.from_torch(converted.state_dict(), converted.config).stop_tokens == (4,)


@pytest.mark.parametrize("stated", [None, 300, -1])
def test_a_model_may_have_none(stated):
    model = jaxcp.hf.from_torch(tiny_model(eos_token_id=stated, num_hidden_layers=1))
    assert model.stop_tokens == ()


def test_a_multimodal_config_has_them_inside_and_outside(tmp_path):
    text = tiny_config("gemma3", eos_token_id=5).to_dict()
    config = {"model_type": "gemma3", "text_config": text, "eos_token_id": [6, 7]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = open_source(str(tmp_path))
    assert source.stop_tokens(Bytes()) == (5, 6, 7)
    assert sorted(source.description.generation_config(None)["eos_token_id"]) == [5, 6, 7]


def test_a_run_adds_those_of_its_own_tokenizer_and_of_its_data(folder, tmp_path):
    other = tiny_tokenizer()
    other.eos_token = "<pad>"
    other.save_pretrained(tmp_path / "other")
    source = open_source(str(folder))
    assert source.stop_tokens(open_tokenizer(str(tmp_path / "other")), [9]) == (0, 2, 3, 4, 9)


def test_an_end_token_that_is_only_in_the_vocabulary(folder):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "added_tokens": 1, "</s>": 7}, "?"))
    core.save(str(folder / "tokenizer.json"))
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token_id == 7
    assert jaxcp.hf.load(folder).stop_tokens == (2, 3, 4, 7)


@pytest.mark.parametrize(
    ("name", "left"),
    [("tokenizer.json", (2, 3, 4)), ("tokenizer_config.json", (2, 3, 4)), ("generation_config.json", (1, 4))],
)
def test_with_a_damaged_file_the_model_loads_and_is_saved_but_generate_needs_stop_tokens(folder, tmp_path, name, left):
    (folder / name).write_text((folder / name).read_text()[:100])
    model = jaxcp.hf.load(folder)
    with pytest.raises(ValueError, match=f"stop tokens are not known, since .*{name}.* pass stop_tokens"):
        model.generate([[5]], 2)
    assert model.generate([[5]], 2, stop_tokens=[9])[0].tokens
    with pytest.warns(UserWarning, match=f"stop tokens may be incomplete, since .*{name}"):
        jaxcp.hf.save(model, tmp_path / "saved")
    assert jaxcp.hf.load(tmp_path / "saved").stop_tokens == left


def test_a_tokenizer_in_another_form_is_not_taken_for_none(folder):
    (folder / "tokenizer.json").unlink()  # as with a tokenizer that has only SentencePiece's file
    with pytest.raises(ValueError, match=r"stop tokens are not known, since .* no tokenizer\.json"):
        jaxcp.hf.load(folder).generate([[5]], 2)


def test_a_loaded_model_needs_its_folder_no_more(folder):
    model = jaxcp.hf.load(folder)
    shutil.rmtree(folder)
    assert model.stop_tokens == (1, 2, 3, 4)


def test_models_share_a_program_if_their_stop_tokens_are_the_same(folder, tmp_path):
    traces = []

    @jax.jit
    def same(model):
        traces.append(model)
        return model

    first, second = (same(jaxcp.hf.load(folder)) for _ in range(2))
    assert len({nnx.graphdef(first), nnx.graphdef(jaxcp.hf.load(folder))}) == 1
    assert second.stop_tokens == (1, 2, 3, 4)
    copied = shutil.copytree(folder, tmp_path / "copied")
    assert same(jaxcp.hf.load(copied)).stop_tokens == (1, 2, 3, 4)
    assert len(traces) == 1
    edit_json(folder / "tokenizer_config.json", eos_token="<pad>")
    assert same(jaxcp.hf.load(folder)).stop_tokens == (0, 2, 3, 4)
    first.stop_tokens = [7]
    assert same(first).stop_tokens == (7,)
