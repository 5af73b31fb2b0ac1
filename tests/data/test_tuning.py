"""A model tuned on conversations stops, and a run whose tokens are no longer right says so."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import jaxcp.train
from jaxcp._errors import InputError
from jaxcp.runs.export import export
from tests.data.helpers import write_lines
from tests.data.templates import SPECIAL, STYLES, chat_tokenizer, untagged
from tests.hf.helpers import from_folder, tiny_config
from tests.training.helpers import column, read_metrics

TUNING = """
output_dir: run
model: {source: base}
data: {files: chat.jsonl, tokenizer: instruct, seq_len: 48}
train: {steps: 60}
optimizer: {learning_rate: 2e-2}
watch: {tensorboard: false}
"""


@pytest.mark.slow
@pytest.mark.parametrize("siblings_eos", ["<|end|>", "</s>"])
def test_a_base_model_tuned_on_chats_stops_at_the_end_of_its_turn(tmp_path, monkeypatch, siblings_eos):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = tiny_config("llama3", vocab_size=300, num_hidden_layers=1, eos_token_id=1, max_position_embeddings=64)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    chat_tokenizer().save_pretrained("base")
    sibling = chat_tokenizer(siblings_eos)
    sibling.chat_template = untagged(STYLES["headers"])
    sibling.save_pretrained("instruct")
    question = {"role": "user", "content": "Hi?"}
    write_lines(tmp_path / "chat.jsonl", {"messages": [question, {"role": "assistant", "content": "Yes."}]})
    Path("run.yaml").write_text(TUNING)

    jaxcp.train.run("run.yaml")
    export("run", "tuned")
    assert json.loads(Path("tuned/generation_config.json").read_text())["eos_token_id"] == [1, SPECIAL.index("<|end|>")]
    tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    written = from_folder("tuned").generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "Yes.<|end|>"

    # Records from memory teach the live model, a resumed one and the run's folder the same stop token.
    in_memory = "output_dir=memory", "data.files=null"
    with jaxcp.train.Trainer("run.yaml", in_memory) as trainer:
        trainer.step([{"messages": [question, {"role": "assistant", "content": "Yes."}]}])
    with jaxcp.train.Trainer("run.yaml", in_memory) as resumed:
        models = trainer.model, resumed.model, jaxcp.hf.load("memory")
    assert [model.stop_tokens for model in models] == [(1, SPECIAL.index("<|end|>"))] * 3


@pytest.fixture
def earlier_run(tmp_path, monkeypatch):
    """The stored run trains an answer that is marked as bad, and splits a long conversation."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "rules_1", tmp_path / "copy"))


def test_an_earlier_run_names_the_difference_and_the_way_on(earlier_run):
    with pytest.raises(InputError, match=r"data\.files=.*began with an earlier jaxcp.*checkpoint\.allow_changes=true"):
        jaxcp.train.run("run.yaml")
    assert jaxcp.train.run("run.yaml", ["checkpoint.allow_changes=true"]) == ("finished", 4)
    assert column(read_metrics(Path("run")), "tokens") == [10, 4, 4, 4]
