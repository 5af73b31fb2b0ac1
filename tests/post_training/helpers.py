"""Runs in this process on records of token ids, and the same losses written plainly in PyTorch."""

import json

import numpy as np
import torch

import jaxcp
from tests.hf.helpers import tiny_model
from tests.training.helpers import read_metrics

RATE = 0.05
SGD = "optimizer={name: sgd, warmup_steps: 0, decay: constant, clip_norm: null, weight_decay: 0}"


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def saved_model(folder, variant="llama3", **changes):
    (model := tiny_model(variant, **changes)).save_pretrained(folder / "base")
    return model


def settings(folder, *overrides, name="run"):
    """Each step holds all the data, if that fits two rows."""
    data = f"data={{files: {folder}/data.jsonl, cache_dir: {folder}/cache, seq_len: 64, batch_size: 2}}"
    paths = f"output_dir={folder / name}", f"model.source={folder}/base", "watch.tensorboard=false"
    return [*paths, data, "train.steps=3", "parallel.context=1", SGD, f"optimizer.learning_rate={RATE}", *overrides]


def train(folder, *overrides, name="run", **options):
    jaxcp.train.run("configs/llama_cp4.yaml", settings(folder, *overrides, name=name), **options)
    return read_metrics(folder / name)


def random_pairs(sizes=((20, 4, 7), (9, 6, 3), (11, 5, 5))):
    rng = np.random.default_rng(0)
    names = "prompt_ids", "chosen_ids", "rejected_ids"
    return [{name: rng.integers(4, 256, n).tolist() for name, n in zip(names, each, strict=True)} for each in sizes]


def torch_log_probs(model, ids, temperature=1.0):
    """Entry t is that of token t + 1."""
    ids = torch.tensor(np.asarray(ids), dtype=torch.long)
    return (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def torch_dpo(policy, reference, pairs, beta):
    def reward(prompt, answer):
        with torch.no_grad():
            before = torch_log_probs(reference, prompt + answer)
        return beta * (torch_log_probs(policy, prompt + answer) - before)[len(prompt) - 1 :].sum()

    margins = torch.stack(
        [reward(x["prompt_ids"], x["chosen_ids"]) - reward(x["prompt_ids"], x["rejected_ids"]) for x in pairs]
    )
    return -torch.nn.functional.logsigmoid(margins).mean(), margins


def sgd(model, loss_of, steps=3):
    optimizer, losses = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], RATE), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def weights_of(source):
    return jaxcp.hf.to_torch(jaxcp.hf.load(source), as_state_dict=True)


def assert_same_weights(found, expected, start, tolerance=1e-4):
    """The run must have moved the weights by far more than the tolerance."""
    assert max((expected[name] - start[name]).abs().max() for name in found) > 20 * tolerance
    for name, x in found.items():
        np.testing.assert_allclose(x, expected[name].detach(), atol=tolerance, rtol=0, err_msg=name)
