"""Finds the weight of the model that each tensor of an adapter belongs to. It reads their shapes and not their values.

After `base_model.model.` and a module's name, PEFT's names end in one of these ways:

    .lora_A.weight, .lora_B.weight        a pair of [rank, inputs] and [outputs, rank]
    .lora_embedding_A, .lora_embedding_B  the same for an embedding, whose inputs are its rows
    .lora_magnitude_vector                DoRA's length for each output
    .weight, .bias and others             a whole tensor, which takes the place of the base model's

A whole tensor is a *copy* that was trained if `modules_to_save` names its module. Otherwise it is the base model's own
tensor as PEFT last had it, such as an embedding that was resized.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxcp._errors import InputError
from jaxcp.hf.adapters.settings import MERGE_IN_PEFT, AdapterSettings
from jaxcp.hf.repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Repository
from jaxcp.hf.tensors import Tensor, open_safetensors
from jaxcp.hf.weights import HEAD, OTHER_TOWERS, TensorMap, TensorPart, parts_in_any_file, plain_name, shape_of
from jaxcp.models.architecture import Architecture
from jaxcp.models.lora import Path

PREFIX = "base_model.model."
# PEFT puts one wrapper round the experts for each of these arrays that it adapts, and the first is the innermost.
EXPERT_ARRAYS = "gate_up_proj", "down_proj"
_PICKLE = "adapter_model.bin"
_TIED = "embed_tokens", "lm_head"
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(\.base_layer)*)\.lora_(embedding_)?(?P<role>A|B|magnitude_vector)(\.weight)?"
)
_WHOLE = re.compile(r"(?P<module>.+?)(\.(?P<wrapper>base_layer|original_module|modules_to_save))?\.(?P<last>[^.]+)")


class Place(NamedTuple):
    """One matrix in the weight tree."""

    path: Path
    at: tuple[int, ...]  # its index along the array's stacked axes: the layer, and then the expert


class Factors(NamedTuple):
    a: np.ndarray  # [rows, rank]
    b: np.ndarray  # [rank, columns]
    magnitude: np.ndarray | None  # it has a length of 1 along the axis that DoRA normalises


@dataclass(frozen=True, eq=False)
class Pair:
    """The adapter of one module, or of one array that holds a matrix of each of a layer's experts."""

    name: str
    rank: int
    scale: float
    tensors: dict[str, Tensor]  # by their roles: `A`, `B` and DoRA's `magnitude_vector`
    parts: list[TensorPart]  # the weights that the module fuses, which share A
    is_reversed: bool  # whether A lies along the columns of the tree's matrix, as for the head

    @property
    def experts(self) -> tuple[int, ...]:
        return self.parts[0].shape[:-2]

    @property
    def widths(self) -> list[int]:
        return [part.shape[-2 if part.is_transposed else -1] for part in self.parts]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape that the tensor of each role must have."""
        first = self.parts[0]
        sides = first.shape[-1 if first.is_transposed else -2], sum(self.widths)
        inputs, outputs = sides[::-1] if self.is_reversed else sides
        inner = self.rank * int(np.prod(self.experts))
        return {"A": (inner, inputs), "B": (outputs, inner), "magnitude_vector": (outputs,)}

    def read(self) -> list[Factors]:
        """Returns the factors of each part, with the experts in front. A has the experts outermost, and B innermost."""
        arrays = {role: tensor.read().astype(np.float32) for role, tensor in self.tensors.items()}
        a = arrays["A"].reshape(*self.experts, self.rank, -1).mT
        b = arrays["B"].reshape(-1, self.rank, *self.experts).T
        magnitude = arrays.get("magnitude_vector")
        if self.is_reversed:
            return [Factors(b.mT, x, None if magnitude is None else magnitude[:, None]) for x in self._split(a.mT)]
        magnitudes = [None] * len(self.parts) if magnitude is None else self._split(magnitude[None])
        return [Factors(a, x, lengths) for x, lengths in zip(self._split(b), magnitudes, strict=True)]

    def _split(self, x: np.ndarray) -> list[np.ndarray]:
        if self.parts[0].is_interleaved:
            return [x[..., part.order :: len(self.parts)] for part in self.parts]
        return np.split(x, np.cumsum(self.widths)[:-1], axis=-1)


class Update(NamedTuple):
    """What a pair adds to one matrix: `scale * a @ b`."""

    pair: Pair
    part: int
    expert: tuple[int, ...]  # empty unless the pair holds all experts


class Adapter:
    """`architecture` is that of the adapted model, which may have more tokens than its base, or a head of its own."""

    def __init__(self, repository: Repository, settings: AdapterSettings, base: Architecture) -> None:
        self.name = repository.name
        self.settings = settings
        self.base = base
        self._embedding = TensorMap(base).embedding
        # PEFT then treats the head as it treats the embedding, though its lists of modules name only that.
        self._ties_head = settings.ensure_weight_tying and base.tie_word_embeddings
        self._read_pair: Callable[[Pair], list[Factors]] = lru_cache(maxsize=2)(Pair.read)
        self.copies: dict[str, Tensor] = {}  # these and `originals` have the names of `weights.plain_name`
        self.originals: dict[str, Tensor] = {}
        factors = self._sort(_open_tensors(repository))
        vocab_size = self._vocab_size()
        untied = base.changed(vocab_size=vocab_size, tie_word_embeddings=False, mtp_depth=0)
        self.parts = parts_in_any_file(untied)
        self._check_whole_tensors()
        self.updates: dict[Place, Update] = {}
        for (module, wrappers), tensors in factors.items():
            self._add(self._pair(module, wrappers, tensors))
        self.architecture = base.changed(vocab_size=vocab_size, tie_word_embeddings=self._stays_tied())
        if self.architecture.tie_word_embeddings:
            self.copies.pop(HEAD, None)

    def factors(self, place: Place) -> Factors:
        update = self.updates[place]
        a, b, magnitude = self._read_pair(update.pair)[update.part]
        return Factors(a[update.expert], b[update.expert], magnitude)

    def _sort(self, stored: dict[str, Tensor]) -> dict[tuple[str, int], dict[str, Tensor]]:
        """Keeps the whole tensors, and returns the others by their module, the wrappers round them, and their role."""
        factors: dict[tuple[str, int], dict[str, Tensor]] = {}
        for name, tensor in self._of_the_text_tower(stored):
            if found := _FACTOR.fullmatch(name):
                wrappers = found["wrappers"].count(".")
                factors.setdefault((found["module"], wrappers), {})[found["role"]] = tensor
                continue
            if not (found := _WHOLE.fullmatch(name)):
                raise self._matches_no_layer(name)
            if found["wrapper"] == "modules_to_save":  # PEFT repeats the copy under this name, and does not read it
                continue
            is_copy = not found["wrapper"] and self.settings.saves(found["module"])
            (self.copies if is_copy else self.originals)[self._plain(f"{found['module']}.{found['last']}")] = tensor
        if self._ties_head and self._embedding in self.copies:
            self.copies[HEAD] = self.copies[self._embedding]
        return factors

    def _of_the_text_tower(self, stored: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor once. An adapter for a model and for its text tower alone has each under two names."""
        seen: dict[str, Tensor] = {}
        skipped = []
        for stored_name, tensor in stored.items():
            name = stored_name.removeprefix(PREFIX)
            plain = self._plain(name)
            if plain.startswith((*OTHER_TOWERS, *self.base.unused_tensors)):
                skipped.append(name)
            elif not tensor.is_float:
                raise InputError(f"{self.name}: {name} is {tensor.kind}, but must be plain floats; {MERGE_IN_PEFT}.")
            elif plain not in seen:
                seen[plain] = tensor
                yield name, tensor
            elif not np.array_equal(tensor.read(), seen[plain].read()):
                raise InputError(f"{self.name} holds two different {plain}, once as {name}; keep one.")
        if not seen:
            raise InputError(f"{self.name}: {ADAPTER_WEIGHTS} has no tensor for the language model; save it again.")
        if skipped:
            warnings.warn(
                f"{self.name}: these tensors are skipped: {skipped[0]} and {len(skipped) - 1} more, which the "
                "language model does not use.",
                stacklevel=2,
            )

    def _vocab_size(self) -> int:
        whole = self.originals | self.copies
        rows = {name: whole[name].shape[0] for name in (self._embedding, HEAD) if name in whole and whole[name].shape}
        size = next(iter(rows.values()), self.base.vocab_size)
        is_shared = self.base.tie_word_embeddings and {self._embedding, HEAD} & self.originals.keys()
        if size != self.base.vocab_size and len(rows) < 2 and not is_shared:
            raise InputError(
                f"{self.name}: {next(iter(rows))} has {size} rows for the base's {self.base.vocab_size} tokens, but "
                "the embedding and the head are not both there; save the adapter with save_embedding_layers=True."
            )
        return size

    def _check_whole_tensors(self) -> None:
        for name, tensor in (*self.originals.items(), *self.copies.items()):
            if name not in self.parts:
                raise self._matches_no_layer(name)
            self._check_shape(name, tensor, shape_of(self.parts[name]))
        modules = {name.rpartition(".")[0] for name in self.copies}
        for name in self.parts:
            module = name.rpartition(".")[0]
            if self.settings.saves(module) and module not in modules and ".experts" not in module:
                raise InputError(
                    f"{self.name}: modules_to_save names {module}, but {ADAPTER_WEIGHTS} lacks {name}; use the "
                    f"{ADAPTER_CONFIG} and the weights of one adapter."
                )

    def _pair(self, module: str, wrappers: int, tensors: dict[str, Tensor]) -> Pair:
        settings = self.settings
        holds_experts = module.endswith(".experts")
        arrays = [f"{module}.{array}" for array in (EXPERT_ARRAYS[::-1] if holds_experts else ["weight"])]
        arrays = list(filter(settings.targets_parameter, arrays))
        if wrappers < len(arrays):
            name = weight = arrays[wrappers]
        elif wrappers or holds_experts:
            raise self._left_out(module, "target_parameters")
        else:
            name, weight = module, f"{module}.weight"
        parts = self.parts.get(self._plain(weight))
        if not parts or parts[0].path[-1] not in ("kernel", "embedding"):
            raise self._matches_no_layer(f"{module}.lora_{next(iter(tensors))}")
        is_head = self._plain(weight) == HEAD
        if not (arrays or (is_head and self._ties_head)) and (key := settings.key_that_leaves_out(module)):
            raise self._left_out(module, key)

        is_reversed = is_head or (holds_experts and are_experts_reversed(self.base))
        pair = Pair(name, settings.rank_of(name), settings.scale_of(name), tensors, parts, is_reversed)
        roles = list(pair.shapes)[: 3 if settings.use_dora else 2]
        for role, shape in pair.shapes.items():
            if (role in tensors) != (role in roles):
                fault = "is there, though use_dora is false" if role in tensors else "is missing"
                raise InputError(f"{self.name}: {module}.lora_{role} {fault}; save the adapter again.")
            if role in tensors:
                self._check_shape(f"{module}.lora_{role}", tensors[role], shape, f" at rank {pair.rank}")
        return pair

    def _add(self, pair: Pair) -> None:
        for number, part in enumerate(pair.parts):
            for expert in np.ndindex(pair.experts):
                self.updates[Place(part.path, part.at + expert)] = Update(pair, number, expert)

    def _stays_tied(self) -> bool:
        """PEFT changes the embedding and the head separately, though both start from the one matrix."""
        if not self.base.tie_word_embeddings or any(place.path[0] in _TIED for place in self.updates):
            return False
        copies = [self.copies[name] for name in (self._embedding, HEAD) if name in self.copies]
        return not copies or (len(copies) == 2 and np.array_equal(copies[0].read(), copies[1].read()))

    def _plain(self, name: str) -> str:
        return plain_name(name, self.base, self._embedding.partition(".")[0])

    def _check_shape(self, name: str, tensor: Tensor, shape: tuple[int, ...], condition: str = "") -> None:
        if tensor.shape != shape:
            raise InputError(
                f"{self.name}: {name} is {list(tensor.shape)}, but the base model needs {list(shape)}{condition}; "
                f"check that {ADAPTER_CONFIG} belongs to these weights, and names the model that they were trained on."
            )

    def _matches_no_layer(self, name: str) -> InputError:
        return InputError(
            f"{self.name}: {name} matches no layer of its base, a {self.base.model_type} of "
            f"{self.base.num_hidden_layers} layers; check base_model_name_or_path, or {MERGE_IN_PEFT}."
        )

    def _left_out(self, module: str, key: str) -> InputError:
        return InputError(
            f"{self.name}: {module} has an adapter, but {key} leaves it out, so PEFT would not apply it; use the "
            f"{ADAPTER_CONFIG} and the weights of one adapter."
        )


def are_experts_reversed(architecture: Architecture) -> bool:
    """PEFT takes Llama 4's experts for `[outputs, inputs]`, which they are not, so its A lies along their outputs."""
    return architecture.model_type == "llama4_text"


def _open_tensors(repository: Repository) -> dict[str, Tensor]:
    if found := repository.fetch([ADAPTER_WEIGHTS]):
        return open_safetensors(found[0])
    if repository.fetch([_PICKLE]):
        raise InputError(
            f"{repository.name!r} has only {_PICKLE}, a pickle, which is not read; load it with PEFT, and call "
            f"save_pretrained, which writes {ADAPTER_WEIGHTS}."
        )
    raise InputError(f"{repository.name!r} has no {ADAPTER_WEIGHTS}; give a folder that PEFT's save_pretrained wrote.")
