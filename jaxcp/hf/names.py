"""Where each of a model's arrays lies among transformers' named tensors."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.models.stack import find_pattern

HEAD = "lm_head.weight"
_SUFFIXES = dict.fromkeys(("kernel", "embedding", "scale", "taps"), "weight") | {"shift": "bias"}
_NOT_STORED = "load"  # a router's memory of the last step

# Patterns in Llama's names, each with what the family writes there.
_RENAMED = {
    "deepseek_v3": {r"\.shared_expert\.": ".shared_experts."},
    "qwen3_next": {r"\.self_attn\.(?=in_proj|out_proj|conv1d|A_log|dt_bias|norm)": ".linear_attn."},
    "gpt2": {
        r"^model\.layers": "transformer.h",
        r"^model\.embed_tokens": "transformer.wte",
        r"^model\.embed_positions": "transformer.wpe",
        r"^model\.norm": "transformer.ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn": "attn",
        "up_proj": "c_fc",
        "o_proj|down_proj": "c_proj",
    },
}
# The tensors that hold several arrays: the parts in order, the whole, and the axis that they lie along.
_JOINED = {
    "qwen3_next": (("q_conv", "k_conv", "v_conv"), "conv1d", 0),
    "gpt2": (("q_proj", "k_proj", "v_proj"), "c_attn", -1),
}
_JOINED_EXPERTS = ("gate_proj", "up_proj"), "gate_up_proj", -2
_QWENS_PREDICTOR = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "layer": "layers.0",
}


class Piece(NamedTuple):
    """All or a part of a tensor."""

    leaf: int  # the array's number in the tree
    at: tuple[int, ...]  # along its first axes: the layer, and the expert
    shape: tuple[int, ...]  # in the tensor
    is_transposed: bool
    place: int = 0  # among the tensor's pieces
    axis: int = 0


def stored_type(name: str, dtype: str) -> str:
    """A router's bias moves in steps that a narrow type would lose."""
    return "float32" if name.endswith("e_score_correction_bias") else dtype


class Names:
    """Files have a tensor for each expert's matrix, and a live model of transformers joins them."""

    def __init__(self, architecture: Architecture, joins_experts: bool = False) -> None:
        self._family, self._joins_experts = architecture.model_type, joins_experts
        self._depth, self._pattern = architecture.num_hidden_layers, find_pattern(architecture.blocks)
        self.embedding = self._renamed("model.embed_tokens.weight")
        self.prefix = self.embedding.partition(".")[0]

    def predictor(self, number: int) -> str | None:
        """How the names of a depth of prediction start, if the family has a place for it. They count from 0."""
        if self._family == "deepseek_v3":
            return f"model.layers.{self._depth + number}."
        return "mtp." if self._family == "qwen3_next" and number == 0 else None

    def copies(self, depths: int) -> dict[str, str]:
        """DeepSeek's files repeat these in each depth of prediction."""
        starts = [self.predictor(number) for number in range(depths) if self._family == "deepseek_v3"]
        repeated = {"embed_tokens.weight": self.embedding, "shared_head.head.weight": HEAD}
        return {f"{start}{name}": original for start in starts for name, original in repeated.items()}

    def tensors(self, weights: Weights) -> dict[str, list[Piece]]:
        found: dict[str, list[Piece]] = {}
        for leaf, (path, array) in enumerate(jax.tree.leaves_with_path(weights)):
            *modules, last = (step.key for step in path)
            is_transposed = last == "kernel" and self._family != "gpt2"
            for index, module in () if last == _NOT_STORED else self._modules(modules, array.shape):
                shape = array.shape[len(index) :]
                piece = Piece(leaf, index, (*shape[:-2], *shape[:-3:-1]) if is_transposed else shape, is_transposed)
                name, piece = self._joined(module, _SUFFIXES.get(last, last), piece)
                found.setdefault(self._renamed(name), []).append(piece)
        return {name: sorted(pieces, key=lambda piece: piece.place) for name, pieces in found.items()}

    def _modules(self, path: list[Any], shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], str]]:
        """An index and a name for each of the modules whose weights are stacked at this path."""
        for index, module in self._in_layers(path):
            if "experts" in path and not self._joins_experts:
                start, _, end = module.rpartition(".")
                yield from (((*index, expert), f"{start}.{expert}.{end}") for expert in range(shape[-3]))
            else:
                yield index, module

    def _in_layers(self, path: list[Any]) -> Iterator[tuple[tuple[int, ...], str]]:
        match path:
            case ["layers", part, number, *rest]:
                depths = self._pattern.depths(part, number)
                for layer, depth in enumerate(np.atleast_1d(depths)):
                    yield (layer,) * isinstance(depths, range), ".".join(["model.layers", str(depth), *rest])
            case ["mtp", number, part, *rest]:
                own = _QWENS_PREDICTOR if self._family == "qwen3_next" else {"norm": "shared_head.norm", "layer": ""}
                yield (), f"{self.predictor(number)}{'.'.join(filter(None, [own.get(part, part), *rest]))}"
            case _:
                yield (), path[0] if path == ["lm_head"] else f"model.{path[0]}"

    def _joined(self, module: str, suffix: str, piece: Piece) -> tuple[str, Piece]:
        start, _, end = module.rpartition(".")
        of_all_experts = start.endswith(".experts")
        parts, whole, axis = _JOINED_EXPERTS if of_all_experts else _JOINED.get(self._family, ((), "", 0))
        if end in parts:
            module, piece = f"{start}.{whole}", piece._replace(place=parts.index(end), axis=axis)
        return module if of_all_experts else f"{module}.{suffix}", piece

    def _renamed(self, name: str) -> str:
        for pattern, replacement in _RENAMED.get(self._family, {}).items():
            name = re.sub(pattern, replacement, name)
        return name
