"""A model under evaluation, which scores rows of tokens split over the devices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np
from jax.sharding import Mesh
from pydantic import Field, PositiveInt

from jaxcp._arrays import to_host
from jaxcp._errors import InputError
from jaxcp._schema import parse_yaml, validate
from jaxcp.attn.masks import PADDING
from jaxcp.models.context_extension import ModelConfig, rescaled
from jaxcp.ops.head import Scores
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.mesh import explaining_lack_of_memory
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.parallel.sharding import placed
from jaxcp.runs.source import is_file_of_sizes, open_source
from jaxcp.runtime.model import LanguageModel

Scorer = Callable[[np.ndarray], Scores]  # from a row of n tokens to the scores of its n - 1 targets


class SubjectConfig(ModelConfig):
    name: str | None = Field(None, min_length=1)
    step: PositiveInt | None = None
    tokenizer: str | None = Field(None, min_length=1)

    @classmethod
    def parse(cls, text: str) -> "SubjectConfig":
        """Parses either a source alone, or this class's keys in YAML's braces."""
        values = parse_yaml(text, repr(text)) if text.startswith("{") else {"source": text}
        return validate(cls, values, f"{text!r}: ")


class Subject:
    """It holds no weights until it is `running`, so several can be checked before any is loaded."""

    def __init__(self, config: SubjectConfig, mesh: Mesh, dtype: str) -> None:
        if is_file_of_sizes(config.source):
            raise InputError(f"{config.source!r} has no weights; give a run, a hub id or a model's folder.")
        source = open_source(config.source, config.step, config.revision)
        self._source, self._mesh, self._dtype = source, mesh, dtype
        self.architecture, self.tokenizer = rescaled(source.architecture, config), source.tokenizer(config.tokenizer)
        rope = config.rope_scaling
        scaling = "" if rope is None else f" with {rope.rope_type} x {rope.factor or 1:g}"
        self.name, self.origin = config.name or source.name + scaling, source.name

    def encode(self, text: str, special_tokens: bool = True) -> np.ndarray:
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

    @property
    def opening(self) -> np.ndarray:
        """What the tokenizer puts before a text, such as BOS."""
        return np.array(self.tokenizer.opening, np.int32)

    def start(self, special_tokens: bool) -> np.ndarray:
        """Returns the tokens that a row starts with."""
        return self.opening if special_tokens else self.opening[:0]

    @contextmanager
    def running(self) -> Iterator[LanguageModel]:
        with (
            jax.set_mesh(self._mesh),
            # On a GPU, float32 would otherwise mean TF32.
            jax.default_matmul_precision("highest" if self._dtype == "float32" else "default"),
            explaining_lack_of_memory("take fewer tokens, raise --context"),
        ):
            model = LanguageModel.blank(self.architecture, self._dtype)
            yield model.with_weights(self._source.weights(placed(model, self._mesh)))

    def scorer(self, model: LanguageModel, length: int) -> Scorer:
        """The scorer compiles once, for `length` tokens, and pads a row that is shorter."""
        layout = model.parallelism.layout(self._mesh, self.architecture, self._dtype, length)
        score_batch = jax.jit(ShardedModel(LanguageModel.blank(self.architecture, self._dtype), layout).scores)

        def score(tokens: np.ndarray) -> Scores:
            count = len(tokens)

            def padded(x: np.ndarray, value: int) -> np.ndarray:
                return np.pad(x, (0, length - len(x)), constant_values=value)

            positions, segment_ids = padded(np.arange(count), 0), padded(np.zeros(count), PADDING)
            row = Batch(padded(tokens, 0), padded(tokens[1:], PADDING), positions, segment_ids)
            batch = layout.distribute(jax.tree.map(lambda x: x.astype(np.int32)[None], row))
            targets, scores = to_host((batch.targets, score_batch(model.weights(), batch)))
            return Scores(*(targets.with_array(x).restore()[0, : count - 1] for x in scores))

        return score
