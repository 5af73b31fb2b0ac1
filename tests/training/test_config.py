from pathlib import Path

import pytest
import yaml

from jaxcp._errors import InputError
from jaxcp.models.parsing import read_architecture
from jaxcp.train.config import load_config
from tests.training.helpers import SIZES

SHIPPED = "configs/llama_cp4.yaml"
LEAST = "output_dir: run\nmodel:\n  source: m.yaml\ntrain:\n  steps: 5\n"


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_config_is_valid_has_a_folder_of_its_own_and_leaves_its_type_to_the_device(path):
    config = load_config(str(path))
    assert (config.output_dir, config.train.dtype) == (f"runs/{path.stem}", "auto")


def test_an_override_adds_to_a_held_out_path():
    held_out = load_config(SHIPPED, ["data.held_out=a.txt", "data.held_out.every=5"]).data.held_out
    assert (held_out.files, held_out.every) == (("a.txt",), 5)


def test_values_take_the_type_of_their_key():
    overrides = "optimizer.learning_rate=3e-4", "data.seq_len=32_768", "seed=010", "output_dir=1.10", "data.files=no"
    config = load_config(SHIPPED, [*overrides, "optimizer.clip_norm=null", "parallel={data: 2}"])
    assert (config.optimizer.learning_rate, config.data.seq_len, config.seed) == (3e-4, 32768, 10)
    assert (config.output_dir, config.data.files, config.optimizer.clip_norm) == ("1.10", ("no",), None)
    assert (config.parallel.data, config.parallel.context) == (2, 4)


def test_a_file_of_the_users_comes_before_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(SHIPPED).parallel.context == 4
    (tmp_path / "configs").mkdir()
    (tmp_path / SHIPPED).write_bytes(f"{LEAST}parallel:\n  # context: 2".replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(SHIPPED).parallel.context == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", r"'train.step' is not a setting; did you mean train.steps\?"),
        ("paralel.context=2", r"'paralel' is not a setting; did you mean parallel\?"),
        ("seq_len=8", r"did you mean data.seq_len\?"),
        ("parallel.colour=2", "use one of .*parallel.data, parallel.pipeline, parallel.fsdp"),
        ("parallel.context=0", "parallel.context='0' should be greater than 0"),
        ("train.steps=true", "train.steps='true' should be a valid integer"),
        ("train.steps=2.5", "should be a valid integer"),
        ("optimizer.learning_rate=nan", "should be a finite number"),
        ("train.dtype=float16", "train.dtype='float16' should be 'auto', 'float32' or 'bfloat16'"),
        ("data.files=", "has no value; give one, or write data.files=null"),
        ("output_dir=run #2", "YAML takes # to start a comment"),
        ("data.files=[*.txt]", r"put a value that starts with \* in quotes"),
        ("optimizer.clip_norm=0", "should be greater than 0; give such a value, or null for none"),
        ("train=3", "train='3' must be a section"),
        ("train.steps", "'train.steps' is not an override; write key=value"),
        ("data.files=[a", "the value of 'data.files', line 1"),
        ("watch.profile=[3, 2]", "must be a first and a last step"),
        ("train.stop_after=9999", "train.stop_after=9999 is past train.steps"),
        ("optimizer={name: sgd, beta2: 0.5}", "optimizer.beta2=0.5 has no effect with optimizer.name=sgd"),
        ("model.rope_scaling={rope_type: yarn}", "rope_scaling of type yarn needs factor"),
        ("model.rope_scaling={rope_type: yarn, facter: 2}", r"did you mean model.rope_scaling.factor\?"),
        ("model.replace_rope_scaling=true", "has no effect without rope_scaling"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_config(SHIPPED, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist; give a YAML file of yours, or one of .*configs/llama_cp4.yaml"),
        ("# nothing\n", "is empty, but must hold settings"),
        ("- 1\n", r"holds \['1'\], but must hold settings"),
        ("seed: 1\n", "output_dir is missing.*\nmodel.source is missing.*\ntrain.steps is missing"),
        (LEAST + "data.seq_len: 8\n", "'data.seq_len' has a dot, which only overrides may use"),
        (LEAST + "  steps: 6\n", "line 6: key 'steps' is repeated"),
        (LEAST + "data:\n\tseq_len: 4\n", r"line 7: .*character '\\t'.*; use spaces in place of tabs"),
        ("seed:\xa01\n" + LEAST, "the no-break space after the colon on line 1"),
        (LEAST + "seed: " + "[" * 5000, "over 32 levels of nesting"),
        (LEAST + "#" * 2**22, "has over 4,194,304 characters"),
        (LEAST + "seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        (LEAST + "seed: !!bool 3", "a value does not fit the tag before it"),
    ],
    ids=[
        "missing",
        "empty",
        "list",
        "incomplete",
        "dotted",
        "repeated",
        "tab",
        "no-break",
        "nested",
        "huge",
        "code",
        "tag",
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(str(tmp_path / "run.yaml"))


def levels_of_aliases(template, count, copies):
    """Returns the entries of a mapping in which each value repeats the one before it."""
    values = [template.replace("ALIASES", ", ".join([f"*a{level}"] * copies)) for level in range(count)]
    return ["a0: &a0 {x: y}", *(f"a{level}: &a{level} {value}" for level, value in enumerate(values, 1))]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (levels_of_aliases("[ALIASES]", 9, 10), "over 65,536 values"),
        (levels_of_aliases("{<<: [ALIASES]}", 9, 10), "over 65,536 values"),
        (levels_of_aliases("[ALIASES]", 2000, 1), "over 32 levels of nesting"),
        (["a: &a " + "x" * 10_000, "b: [" + "*a, " * 500 + "]"], "over 4,194,304 characters"),
        (["a: &a [*a]"], "an alias is inside the value that it stands for"),
        (["a: &a {b: [{<<: *a}]}"], "an alias is inside the value that it stands for"),
    ],
    ids=["lists", "merges", "deep", "long", "itself", "merges itself"],
)
def test_aliases_that_expand_without_bound_are_refused_in_one_line(tmp_path, entries, message):
    (path := tmp_path / "a.yaml").write_text("\n".join(entries))
    override = "data.chat_template_kwargs={" + ", ".join(entries) + "}"
    for read in (load_config, read_architecture, lambda _: load_config(SHIPPED, [override])):
        with pytest.raises(InputError, match=rf"^.*, line \d+: {message}.*$"):
            read(str(path))


def test_aliases_and_merges_share_settings(tmp_path):
    sources = "data:\n  sources:\n    - &web {files: &files [a, b], weight: 3}\n    - {<<: *web, weight: 1}\n"
    (tmp_path / "run.yaml").write_text(f"{LEAST}{sources}  held_out: *files\n")
    data = load_config(str(tmp_path / "run.yaml")).data
    assert [(source.files, source.weight) for source in data.sources] == [(("a", "b"), 3), (("a", "b"), 1)]
    assert data.held_out.files == ("a", "b")


def test_a_message_lists_only_the_first_of_many_wrong_settings():
    with pytest.raises(InputError, match=r"^(.*\n){20}80 more settings are wrong\.$"):
        load_config(SHIPPED, ["data.files=[" + "[], " * 100 + "]"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_key_value_heads": 3}, r"num_key_value_heads=3 does not divide num_attention_heads=4; .*\[1, 2, 4\]"),
        ({"hidden_size": 30, "model_type": "qwen2"}, "does not divide hidden_size=30; set head_dim"),
        ({"hidden_size": 30, "head_dim": 8}, "does not divide hidden_size=30; change one of them"),
        ({"head_dim": 7}, "head_dim=7 is odd"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "has 1 entries, but num_hidden_layers=2"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "there is no window; set sliding_window"),
        ({"sliding_window": 4}, "model.yaml: 'sliding_window' is not a setting"),
        ({"model_type": "falcon"}, "model_type='falcon' is not implemented"),
    ],
)
def test_a_bad_architecture_is_named(tmp_path, change, message):
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(SIZES | change))
    with pytest.raises(InputError, match=message):
        read_architecture(str(tmp_path / "model.yaml"))
