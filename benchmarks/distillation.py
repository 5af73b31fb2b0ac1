"""A step of distillation beside TRL's. SmolLM2-135M teaches the student in `models/smollm2_small.yaml`.

It needs `pip install trl`, and downloads the teacher.

JAX_PLATFORMS=cpu python -m benchmarks.distillation
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import torch
import transformers
import trl
import yaml

from benchmarks.post_training import MODEL, TRL_OPTIONS, raced, stepper, trl_stepper

STUDENT = "models/smollm2_small.yaml"


class Case(NamedTuple):
    rows: int
    prompt: int
    answer: int
    beta: float


CASES = {
    "texts, forward KL": Case(rows=1, prompt=1, answer=1023, beta=0),
    "answers to long prompts, reverse KL": Case(rows=1, prompt=768, answer=256, beta=1),
}


def in_trl(ids: np.ndarray, case: Case, student_folder: str, losses: list[float]) -> Callable[[], None]:
    """TRL's trainer samples its answers. Here it gets them, so that only the step is timed."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    trainer = trl.DistillationTrainer(
        model=load(student_folder, dtype="float32"),
        teacher_model=load(MODEL, dtype="float32"),
        args=trl.DistillationConfig(student_folder, beta=case.beta, **TRL_OPTIONS),
        train_dataset=datasets.Dataset.from_list([{"prompt": "unused"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>"),
    )
    parts = {"prompt": torch.tensor(ids[:, : case.prompt]), "completion": torch.tensor(ids[:, case.prompt :])}
    batch = {f"{name}_ids": x for name, x in parts.items()}
    batch |= {f"{name}_mask": torch.ones_like(x) for name, x in parts.items()}
    return trl_stepper(trainer, batch, losses)


def compare(name: str, case: Case, student_folder: str) -> None:
    """Both sides are in float32, with no remat."""
    length = case.prompt + case.answer
    ids = np.random.default_rng(0).integers(100, 40_000, (case.rows, length))
    records = [{"prompt_ids": row[: case.prompt], "completion_ids": row[case.prompt :]} for row in ids.tolist()]
    overrides = (
        f"model.source={student_folder}",
        f"objective={{name: distill, teacher: {MODEL}, beta: {case.beta}}}",
        f"data={{seq_len: {length}, batch_size: {case.rows}}}",
        "train.remat=none",
    )
    ours: list[float] = []
    theirs: list[float] = []
    result = raced(stepper(records, ours, *overrides), in_trl(ids, case, student_folder, theirs))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    print(f"{name}: {result}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**yaml.safe_load(Path(STUDENT).read_text()))
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        for name, case in CASES.items():
            compare(name, case, folder)


if __name__ == "__main__":
    main()
