"""Decides what a run's rows are for, whether their samples share prefixes, and how large they are if the run samples.

A teacher reads the same rows as its student, so each decision must suit both models.
"""

from collections.abc import Mapping

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError
from jaxcp.data.batches import Purpose
from jaxcp.data.sharing import Sharing
from jaxcp.models.architecture import Architecture
from jaxcp.objectives import Objective
from jaxcp.objectives.dpo import dpo
from jaxcp.objectives.grpo import grpo
from jaxcp.parallel.sharding import DATA, FSDP, PIPELINE, SEQUENCE
from jaxcp.train.config import Config, with_overrides

_ROW_MULTIPLE = 16  # each device holds a multiple of this many tokens of a row whose length jaxcp chooses


def purpose_of(
    config: Config, architecture: Architecture, objective: Objective | None = None, teacher: Architecture | None = None
) -> Purpose:
    if objective and config.objective.name != "next_token":
        raise InputError(f"objective.name={config.objective.name} has no effect beside your own objective; remove it.")
    name = "your own objective" if objective else f"objective.name={config.objective.name}"
    if config.objective.name in ("dpo", "grpo"):
        objective = grpo(config.objective) if config.objective.is_grpo else dpo(config.objective.beta)
    if objective and architecture.mtp_depth:
        raise InputError(f"{name} has no loss for the model's MTP modules; set model.mtp_depth=0.")
    if objective and not config.data.document_mask:
        raise InputError(f"{name} needs each sample to see only itself; set data.document_mask=true.")
    spans = tuple(each.local_span for each in (architecture, teacher) if each and each.local_span)
    sharing = Sharing(spans, architecture.mtp_depth, only_prompts=bool(objective) or config.objective.on_policy)
    obstacle = obstacle_to_sharing(architecture, config.data.seq_len, teacher)
    return Purpose(objective, sharing if has_trees(config, architecture, teacher) else None, obstacle)


def has_trees(config: Config, architecture: Architecture, teacher: Architecture | None = None) -> bool:
    return config.data.share_prefixes is True and not obstacle_to_sharing(architecture, config.data.seq_len, teacher)


def obstacle_to_sharing(architecture: Architecture, seq_len: int, teacher: Architecture | None = None) -> str | None:
    """Names the part of the model or its teacher for which the samples must stay apart, if there is one."""
    if teacher and (obstacle := obstacle_to_sharing(teacher, seq_len)):
        return f"teacher's {obstacle}"
    if architecture.recurrent_layers:  # their state would have to be copied at each fork
        return "recurrent layers"
    return "RoPE, which depends on each sample's length," if seq_len > architecture.fixed_rope_length else None


def with_rows_for_groups(
    config: Config,
    architecture: Architecture,
    sizes: Mapping[str, int],
    longest_prompt: int | None = None,
    teacher: Architecture | None = None,
) -> Config:
    """Sizes the rows of a run that samples its answers, on a mesh of these `sizes`. Other configs stay as they are.

    By default `data.batch_size` is the fewest rows that the layout takes, since a step runs as many microbatches as its
    samples need. `data.seq_len` is lowered to the most that the step's groups can fill of each row.
    """
    objective = config.objective
    if not objective.samples_answers:
        return config
    rows = config.data.batch_size
    if "batch_size" not in config.data.model_fields_set:
        rows = sizes[DATA] * sizes[FSDP] * (config.train.microbatches or sizes[PIPELINE])
    length = config.data.seq_len
    if longest_prompt:
        sample = longest_prompt + objective.max_new_tokens
        fixed_rope_length = min(each.fixed_rope_length for each in (architecture, teacher) if each)
        if sample <= fixed_rope_length:  # longer rows could not share prompts
            length = int(min(length, fixed_rope_length))
        if config.data.share_prefixes is True and not obstacle_to_sharing(architecture, length, teacher):
            repeated_for_mtp = (objective.samples - 1) * architecture.mtp_depth
            group = objective.tokens_of_group(longest_prompt) + repeated_for_mtp
            needed = ceil_div(objective.prompts_per_step, rows) * group
        else:
            needed = ceil_div(objective.prompts_per_step * objective.samples, rows) * sample
        length = min(length, needed + -needed % (_ROW_MULTIPLE * sizes[SEQUENCE]))
    return with_overrides(config, [f"data.batch_size={rows}", f"data.seq_len={length}"])
