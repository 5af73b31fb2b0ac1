"""MTP modules are trained, exported and read back, in families with MoE layers or with learned positions."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers

import jaxcp
from jaxcp._errors import InputError
from jaxcp.models.decoder import Decoder
from jaxcp.parallel.sharding import placed
from jaxcp.runs.export import export
from jaxcp.runs.source import open_source
from tests.cases import cpu_mesh
from tests.hf.helpers import TEXT, logits_of, random_tokens, tiny_model
from tests.training.helpers import column, read_metrics

pytestmark = pytest.mark.slow


def train(folder, config, *overrides):
    (folder / "book.txt").write_text(TEXT)
    short = f"data={{files: {folder}/book.txt, seq_len: 32}}", "train.steps=3", "optimizer.warmup_steps=0"
    return jaxcp.train.run(f"configs/{config}_cp2.yaml", [f"output_dir={folder}/run", *short, *overrides])


def weights_of(source, mtp_depth):
    source = open_source(str(source))
    model = Decoder.blank(source.architecture.changed(mtp_depth=mtp_depth))
    return jax.device_get(source.weights(placed(model, cpu_mesh(1))))


@pytest.mark.parametrize(
    ("config", "stored"),
    [
        pytest.param("deepseek", "model.layers.3.shared_head.norm.weight", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_next", "mtp.pre_fc_norm_hidden.weight", marks=pytest.mark.exhaustive),
    ],
)
def test_a_shipped_config_trains_and_its_mtp_module_goes_through_an_export(tmp_path, config, stored):
    train(tmp_path, config, "model.mtp_depth=1")
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["loss"] < first["loss"] and last["mtp_loss"]["1"] < first["mtp_loss"]["1"]
    assert (first["tokens"], first["mtp_tokens"]) == (64, {"1": 62})
    assert 0 < last["mtp_acceptance"]["1"] < 1 < last["expert_imbalance"]

    export(str(tmp_path / "run"), str(out := tmp_path / "out"))
    assert stored in safetensors.numpy.load_file(out / "model.safetensors")
    saved, back = weights_of(tmp_path / "run", 1), weights_of(out, 2)
    for (path, x), y in zip(jax.tree.leaves_with_path(saved), jax.tree.leaves(back), strict=True):
        assert x.any() and (path[-1].key == "load" or np.array_equal(x, y)), path
    with pytest.warns(UserWarning, match=r"skipped: (model.layers.3|mtp).\* \(\d+\); model.mtp_depth trains"):
        logits = jaxcp.hf.load(out)(tokens := random_tokens(1, 20))
    np.testing.assert_allclose(
        logits, logits_of(transformers.AutoModelForCausalLM.from_pretrained(out), tokens), atol=1e-4
    )


@pytest.mark.exhaustive
def test_a_family_with_no_place_for_mtp_modules_keeps_them_in_the_run(tmp_path, capsys):
    (original := tiny_model("gpt2")).save_pretrained(tmp_path / "base")
    given = f"model.source={tmp_path}/base", "optimizer.learning_rate=0"
    train(tmp_path, "gpt2", *given, "model.mtp_depth=2", "train.stop_after=2")
    notes = capsys.readouterr().out
    assert "attn_pdrop=0.1" in notes and "no weights for 2 of the MTP modules" in notes
    assert [list(each) for each in column(read_metrics(tmp_path / "run"), "mtp_loss")] == [["1", "2"]] * 2
    with pytest.raises(InputError, match=r"architecture.mtp_depth=1 \(was 2\)"):
        train(tmp_path, "gpt2", *given, "model.mtp_depth=1")

    with pytest.warns(UserWarning, match=r"MTP modules \[2\] are skipped"):
        assert list(weights_of(tmp_path / "run", 1)["mtp"]) == [0]
    with pytest.warns(UserWarning, match=r"gpt2 has no place for the MTP modules \[1, 2\]"):
        export(str(tmp_path / "run"), str(out := tmp_path / "out"))
    assert "mtp_depth" not in json.loads((out / "config.json").read_text())
    back, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager"),
        random_tokens(1, 9),
    )
    np.testing.assert_array_equal(logits_of(back, tokens), logits_of(original, tokens))
