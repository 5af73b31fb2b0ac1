import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxcp
from jaxcp._errors import InputError
from jaxcp.cli import app
from jaxcp.hf.tokenizer import open_tokenizer
from jaxcp.models.parsing import parse_architecture
from jaxcp.train.config import load_config
from jaxcp.train.inputs import source_of
from tests.cases import cpu_mesh
from tests.hf.helpers import TEXT, from_folder, logits_of, random_tokens, tiny_model


@pytest.mark.exhaustive
def test_the_real_models_logits_on_four_devices():
    """The logits reach -340, and at that size float32 leaves transformers itself up to 0.01 from its float64 result."""
    name = "openai-community/gpt2"
    tokens = open_tokenizer(name).encode([TEXT])[0][None, :255]
    ours, theirs = jaxcp.hf.load(name, cpu_mesh(4))(tokens), logits_of(from_folder(name), tokens)
    assert np.abs(jax.nn.log_softmax(ours) - jax.nn.log_softmax(theirs)).max() < 1e-3
    assert np.median(gaps := np.abs(ours - theirs)) < 1e-3 and gaps.max() < 1e-4 * np.abs(theirs).max()


def test_a_row_may_be_longer_than_the_positions_but_no_document():
    oracle, tokens = tiny_model("gpt2", scale_attn_weights=False), random_tokens(1, 170)
    model, ids = jaxcp.hf.from_torch(oracle), np.repeat([[0, 1, -1]], [30, 64, 76], axis=1)
    np.testing.assert_allclose(model(tokens, ids)[:, 30:94], logits_of(oracle, tokens[:, 30:94]), atol=1e-4)
    with pytest.raises(ValueError, match="a token is at position 64, but the model has embeddings for 0 to 63"):
        model(tokens)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.seq_len=1025", "data.seq_len=1025 is past the 1024 positions"),
        ("model.rope_scaling={rope_type: yarn, factor: 2}", "rope_scaling has no effect on GPT-2"),
    ],
)
def test_its_context_cannot_be_extended(override, message):
    with pytest.raises(InputError, match=message):
        source_of(load_config("configs/gpt2_cp2.yaml", [override]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["eval", "--passkey", "900"], "--passkey=900"), (["compare", ".", "--prompt", "a" * 65], "tokens=65")],
)
def test_commands_refuse_a_length_past_the_positions_at_once(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    tiny_model("gpt2").save_pretrained(tmp_path)
    result = CliRunner().invoke(app, [*arguments, "."], catch_exceptions=False)
    assert (result.exit_code, f"{message} is past the 64 positions" in result.output) == (2, True), result.output


def test_an_error_has_the_key_as_it_was_written():
    with pytest.raises(InputError, match=r"^file: n_embd='wide' should be a valid integer[^\n]*$"):
        parse_architecture({"model_type": "gpt2", "n_embd": "wide"}, "file")
