"""The language model: an embedding, a stack of layers and a head."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxcp._shapes import Int
from jaxcp.api.attention import attention
from jaxcp.models.architecture import Architecture, LayerKind
from jaxcp.models.layers import Context, Hidden, Parts, make_layer
from jaxcp.models.loss import Head
from jaxcp.models.remat import rematerialised
from jaxcp.models.rope import Turns
from jaxcp.models.sharding import by_token, gathered, on_mesh
from jaxcp.models.stack import LayerStack

Weights = dict[Any, Any]  # a model's float32 arrays, in nested dicts


class Decoder(nnx.Module):
    """Weights are float32, and `dtype` is the type of activations. With no `mesh`, it runs on the one in context."""

    def __init__(self, architecture: Architecture, dtype: DTypeLike, key: Array, mesh: Mesh | None = None) -> None:
        own_key, layers_key = jax.random.split(key)
        parts = Parts(architecture, own_key)
        self.architecture, self.dtype, self.mesh = architecture, jnp.dtype(dtype), mesh
        self.embed_tokens = parts.embedding()
        self.layers = LayerStack(architecture.kinds, partial(make_layer, architecture), layers_key)
        self.norm = parts.norm()
        self.lm_head = None if architecture.tie_word_embeddings else parts.embedding()

    @staticmethod
    def blank(architecture: Architecture, dtype: DTypeLike = "float32", mesh: Mesh | None = None) -> "Decoder":
        """With shapes in place of its weights."""
        return jax.eval_shape(lambda: Decoder(architecture, dtype, jax.random.key(0), mesh))

    def weights(self) -> Weights:
        return nnx.to_pure_dict(nnx.state(self))

    def with_weights(self, weights: Weights) -> "Decoder":
        return nnx.merge(nnx.graphdef(self), weights)

    @property
    def matrix_weights(self) -> int:
        """Those that each token is multiplied by."""
        kernels = (x.size for path, x in jax.tree.leaves_with_path(self.weights()) if path[-1].key == "kernel")
        return sum(kernels) + self.architecture.vocab_size * self.architecture.hidden_size

    @property
    def head(self) -> Head:
        return Head(gathered(self.lm_head or self.embed_tokens).embedding[...], self.architecture.traits.logit_cap)

    def turns(self, positions: Int[Array, "batch seq"]) -> dict[LayerKind, Turns]:
        return {kind: self.architecture.rope(kind).turns(positions) for kind in dict.fromkeys(self.architecture.kinds)}

    def as_input(self, rows: Hidden, tokens: Int[Array, "batch seq"]) -> Hidden:
        """From the embedding's rows, looked up in float32 so that a frequent token's gradients add up in it."""
        architecture = self.architecture
        if architecture.pad_token_id is not None:
            is_pad = tokens[..., None] == architecture.pad_token_id % architecture.vocab_size
            rows = jnp.where(is_pad, lax.stop_gradient(rows), rows)
        return (rows * architecture.traits.embedding_scale).astype(self.dtype)

    def __call__(self, tokens: Any, segment_ids: Any = None, positions: Any = None) -> Array:
        """`[batch, seq]` integers in natural order to float32 logits. By default positions restart at each document."""
        tokens = _checked_integers("tokens", tokens, None)
        if not isinstance(tokens, jax.core.Tracer) and getattr(tokens, "is_fully_addressable", True):
            _check_in_vocabulary(np.asarray(tokens), self.architecture.vocab_size)
        segment_ids, positions = (
            None if x is None else _checked_integers(name, x, tokens.shape)
            for name, x in [("segment_ids", segment_ids), ("positions", positions)]
        )
        return on_mesh(self.mesh, _logits, tokens, segment_ids, positions, self)


@jax.jit
def _logits(tokens: Array, segment_ids: Array | None, positions: Array | None, model: Decoder) -> Array:
    if positions is None:
        positions = lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
        if segment_ids is not None:
            starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
            positions -= lax.cummax(jnp.where(starts, positions, 0), axis=1)

    def attend(_: LayerKind, *qkv: Array, **of_layer: Any) -> Array:
        return attention(*qkv, is_causal=True, segment_ids=segment_ids, **of_layer)

    context = Context(model.turns(by_token(positions)), attend)
    run = rematerialised(lambda layer, x: by_token(gathered(layer)(by_token(x), context)), "layer")
    x = model.as_input(by_token(gathered(model.embed_tokens)(tokens)), tokens)
    return model.head.logits(model.norm(model.layers(run, x)))


def _checked_integers(name: str, x: Any, shape: tuple[int, ...] | None) -> Any:
    x = x if isinstance(x, Array) else np.asarray(x)
    if x.ndim != 2 or not x.size or x.shape != (shape or x.shape) or not jnp.issubdtype(x.dtype, jnp.integer):
        wanted = f"{list(shape)}, as tokens is" if shape else "[batch, seq]; for one row, pass tokens[None]"
        raise ValueError(f"{name} is {x.dtype}{list(x.shape)}, but must be integers of shape {wanted}.")
    return x


def _check_in_vocabulary(tokens: np.ndarray, size: int) -> None:
    if (outside := tokens[(tokens < 0) | (tokens >= size)]).size:
        raise ValueError(f"tokens holds {outside[0]}, but ids run from 0 to {size - 1}; use the model's own tokenizer.")
