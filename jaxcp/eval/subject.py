"""A model under evaluation, which scores rows of tokens split over the devices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np
from pydantic import Field

from jaxcp._arrays import to_host
from jaxcp._errors import InputError, RunError
from jaxcp._schema import parse_yaml, validate
from jaxcp.attn.masks import PADDING
from jaxcp.models.context_extension import ModelConfig, rescaled
from jaxcp.models.decoder import Decoder
from jaxcp.ops.head import Scores
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.config import ParallelConfig
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.mesh import explaining_lack_of_memory, make_mesh
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.parallel.sharding import placed
from jaxcp.runs.source import is_file_of_sizes, open_source
from jaxcp.runtime.model import LanguageModel
from jaxcp.train.config import dtype_for

# It takes a row of n tokens and the length to pad it to, and returns the scores of the row's n - 1 targets.
Scorer = Callable[[np.ndarray, int], Scores]


class SubjectConfig(ModelConfig):
    name: str | None = Field(None, min_length=1)
    tokenizer: str | None = Field(None, min_length=1)


def _parallel(context: int | None, processes: int) -> ParallelConfig:
    """Several processes must use all their devices. Those that `context` leaves over split the rows."""
    if processes == 1:
        return ParallelConfig(context=context or 1)
    return ParallelConfig(context="auto") if context is None else ParallelConfig(context=context, data="auto")


class Subject:
    """It holds no weights until it is `running`, so several can be checked before any is loaded.

    `model` is either a source alone, or the keys of `SubjectConfig` in YAML's braces.
    """

    def __init__(
        self,
        model: str,
        context: int | None,
        dtype: str = "float32",
        special_tokens: bool = True,
        machines: Sequence[str] = ("",),
    ) -> None:
        self.mesh = make_mesh(_parallel(context, len(machines)), machines, flag="--context")
        self.dtype = dtype_for(self.mesh.local_devices[0]) if dtype == "auto" else dtype
        keys = parse_yaml(model, repr(model)) if model.startswith("{") else {"source": model}
        config = validate(SubjectConfig, keys, f"{model!r}: ")
        if is_file_of_sizes(config.source):
            raise InputError(f"{config.source!r} has no weights; give a run, a hub id or a model's folder.")
        self.source = open_source(config.source, config.step, config.revision)
        self.architecture = rescaled(self.source.architecture, config)
        self.tokenizer = self.source.tokenizer(config.tokenizer)
        self.opening = np.array(self.tokenizer.opening if special_tokens else [], np.int32)  # starts a row, as BOS does
        rope = config.rope_scaling
        scaling = "" if rope is None else f" with {rope.rope_type} x {rope.factor or 1:g}"
        self.name = config.name or self.source.name + scaling

    def encode(self, text: str, special_tokens: bool = False) -> np.ndarray:
        return self._checked(self.tokenizer.encode([text], special_tokens)[0])

    def encode_after(self, before: str, texts: Sequence[str]) -> list[np.ndarray]:
        """Tokenises each text as the continuation of `before`, since some tokenizers add a space at the start."""
        start, *wholes = self.tokenizer.encode([before, *(before + text for text in texts)], special_tokens=False)
        shared = (np.cumprod(whole[: len(start)] == start[: len(whole)]).sum() for whole in wholes)
        return [self._checked(whole[count:]) for whole, count in zip(wholes, shared, strict=True)]

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        vocab_size = self.architecture.vocab_size
        if (largest := int(ids.max(initial=0))) >= vocab_size:
            raise InputError(
                f"the text has token {largest} in {self.tokenizer.name}, but the model has vocab_size={vocab_size}; "
                "use the model's own tokenizer."
            )
        return ids.astype(np.int32)

    def check_finite(self, values: np.ndarray | float) -> None:
        if not np.isfinite(values).all():
            raise RunError(f"{self.name} gives an output that is not finite; check its weights, or use float32.")

    @contextmanager
    def running(self) -> Iterator[LanguageModel]:
        with (
            jax.set_mesh(self.mesh),
            # On a GPU, float32 would otherwise mean TF32.
            jax.default_matmul_precision("highest" if self.dtype == "float32" else "default"),
            explaining_lack_of_memory("take fewer tokens, raise --context"),
        ):
            model = LanguageModel.blank(self.architecture, self.dtype)
            model.stop_tokens = self.source.stop_tokens(self.tokenizer)
            yield model.with_weights(self.source.weights(placed(model, self.mesh)))

    def scorer(self, model: LanguageModel) -> Scorer:
        """The scorer compiles once for each length that it pads to."""
        blank = Decoder.blank(self.architecture, self.dtype)

        @cache
        def program(length: int) -> tuple[Layout, Callable[..., Scores]]:
            layout = model.parallelism.layout(self.mesh, self.architecture, self.dtype, length)
            return layout, jax.jit(ShardedModel(blank, layout).scores)

        def score(tokens: np.ndarray, length: int) -> Scores:
            count = len(tokens)
            row = Batch(tokens, np.append(tokens[1:], PADDING), np.arange(count), np.zeros(count))
            row = jax.tree.map(lambda x, fill: np.append(x, [fill] * (length - count)).astype(np.int32), row, row.fills)
            layout, score_batch = program(length)
            batch = layout.distribute(Batch.stack([row]))
            targets, ordered = to_host((batch.targets, score_batch(model.weights(), batch)))
            scores = jax.tree.map(lambda x: targets.with_array(x).restore()[0, : count - 1], ordered)
            self.check_finite(scores.losses)
            return scores

        return score
