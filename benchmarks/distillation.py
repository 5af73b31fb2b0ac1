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

from benchmarks.post_training import MODEL, RATE, stepper
from jaxcp.tools.timing import race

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
    student = load(student_folder, dtype="float32")
    options = {"bf16": False, "gradient_checkpointing": False, "use_cpu": True, "report_to": "none"}
    trainer = trl.DistillationTrainer(
        model=student,
        teacher_model=load(MODEL, dtype="float32"),
        args=trl.DistillationConfig(student_folder, beta=case.beta, **options),
        train_dataset=datasets.Dataset.from_list([{"prompt": "unused"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>"),
    )
    optimizer = torch.optim.AdamW(student.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0, fused=True)
    parts = {"prompt": torch.tensor(ids[:, : case.prompt]), "completion": torch.tensor(ids[:, case.prompt :])}
    batch = {f"{name}_ids": x for name, x in parts.items()}
    batch |= {f"{name}_mask": torch.ones_like(x) for name, x in parts.items()}

    def step() -> None:
        (loss := trainer.compute_loss(student.train(), batch)).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return step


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
    steps = {"jaxcp": stepper(records, ours, *overrides), "TRL": in_trl(ids, case, student_folder, theirs)}
    # A step that follows the other side's must first win back its memory, so each side takes two in a turn.
    seconds = race({(side, turn): step for side, step in steps.items() for turn in range(2)}, rounds=2)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    own, other = (seconds[side, 1] for side in steps)
    print(f"{name}: jaxcp {own:.1f} s, TRL {other:.1f} s, so {other / own:.2f} x its speed", flush=True)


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
