"""Counts what generation holds and moves: in programs compiled for absent H100s, and in real arrays on CPU devices."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxcp.generation.decode import begin, decode
from jaxcp.generation.layout import GenerationLayout, Shape
from jaxcp.generation.memory import GenerationMemory, weights_read
from jaxcp.generation.prefill import padded_batch, prefill
from jaxcp.generation.weights import decoding_weights
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.tools.generation_estimate import COLLECTIVE_SECONDS
from jaxcp.tools.generation_programs import GenerationPrograms
from tests.instruments.absent import absent_mesh
from tests.instruments.launches import Launch, launches
from tests.instruments.step_counts import Case, seconds_of, tiny
from tests.instruments.traffic import bytes_in

_COLLECTIVES = "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"


class Generation(NamedTuple):
    """One batch in bfloat16, on H100s that all split the sequence."""

    model: Case
    cards: int
    length: int
    prompts: int = 1
    samples: int = 1
    new_tokens: int = 256

    def programs(self) -> GenerationPrograms:
        architecture = self.model.architecture.changed(mtp_depth=0)
        layout = GenerationLayout(architecture, "bfloat16", None, Parallelism(absent_mesh("h100", self.cards)))
        return GenerationPrograms(layout, layout.shape(self.prompts, self.length, self.samples, self.new_tokens))

    def with_layers(self, layers: int) -> "Generation":
        return self._replace(model=self.model._replace(layers=layers))


CASES = {
    "8b_2m": Generation(Case("llama3_8b"), cards=8, length=2**21),
    "1b_32k": Generation(Case("llama3_2_1b"), cards=1, length=32_768),
    "groups": Generation(Case("llama3_2_1b", layers=4), cards=1, length=1024, prompts=64, samples=8, new_tokens=512),
    "experts": Generation(Case("qwen3_30b_a3b", layers=4), cards=1, length=32_768, samples=8),
    "mla": Generation(Case("deepseek_v3", layers=4), cards=8, length=131_072, samples=8),
    "windows": Generation(Case("gemma3_4b", layers=6), cards=2, length=32_768, prompts=4, samples=8, new_tokens=2048),
    "deltanet": Generation(Case("qwen3_5_9b", layers=4), cards=2, length=32_768, prompts=4, samples=8),
}


class DecodeCounts(NamedTuple):
    """One device's work in a step of decoding, when every slot of the cache is filled."""

    operations: list[Launch]
    needed_bytes: float  # the cache, and the weights without the embedding's rows and experts that no token takes
    bytes_around_the_loop: int  # in each round of steps

    @property
    def bytes(self) -> int:
        return sum(each.runs * each.bytes for each in self.operations)

    @property
    def launches(self) -> int:
        return sum(each.runs for each in self.operations)

    @property
    def collectives(self) -> int:
        return sum(each.runs for each in self.operations if each.opcode in _COLLECTIVES)

    @property
    def other_bytes(self) -> int:
        """The bytes outside products and kernels. A copy of a cache or of a weight would be among them."""
        return sum(each.runs * each.bytes for each in self.operations if each.kind == "other")

    @property
    def seconds(self) -> float:
        """An estimate, by the rates of `step_counts`."""
        return sum(map(seconds_of, self.operations)) + self.collectives * COLLECTIVE_SECONDS


def count_decode_step(programs: GenerationPrograms) -> DecodeCounts:
    layout = programs.layout
    shape = programs.shape
    assert all(kernel.name != "xla" for kernel in layout.kernels.values()), "its loops have no known length"
    tokens = shape.rows // layout.row_devices * shape.samples
    prompts = programs.for_decode[3]
    stacked = (x.sharding.shard_shape(x.shape) for state in prompts.states for x in state.values() if x.ndim == 5)
    layers_in = {(math.prod(dims[:3]), *dims[3:]): dims[0] for dims in stacked}

    def as_read(launch: Launch) -> Launch:
        """A decode kernel reads one layer of a stack, and an experts' kernel only the experts that were chosen."""
        stacks = [each for each in launch.operands if len(each.dims) == 3]
        if launch.kernel_name == "decode":
            unread = sum(each.bytes * (1 - 1 / layers_in.get(each.dims, 1)) for each in stacks)
        elif launch.kernel_name.startswith("grouped"):
            unread = sum(each.bytes for each in stacks) * (1 - layout.architecture.moe.share_chosen(tokens))
        else:
            unread = 0
        return launch._replace(bytes=launch.bytes - round(unread))

    operations = launches(programs.decode.as_text())
    memory = GenerationMemory.of(layout, shape)
    return DecodeCounts(
        operations=[as_read(each) for each in operations if each.is_in_open_loop],
        needed_bytes=weights_read(layout, tokens) + memory.prompts + memory.answers,
        bytes_around_the_loop=sum(each.runs * each.bytes for each in operations if not each.is_in_open_loop),
    )


def on_cpus(
    sizes: str, sequence: int = 1, tensor: int = 1, data: int = 1, fsdp: int = 1, **changes: int
) -> GenerationLayout:
    """Returns the layout of one of the models in models/, in float32. A large model is shrunk."""
    case = Case(sizes, overrides=("data.seq_len=64",))
    architecture = (case if sizes.endswith("tiny") else tiny(case)).architecture.changed(mtp_depth=0, **changes)
    shape = data, fsdp, tensor, sequence
    mesh = Mesh(np.reshape(jax.devices("cpu")[: math.prod(shape)], shape), ("data", "fsdp", "tensor", "sequence"))
    return GenerationLayout(architecture, "float32", None, Parallelism(mesh))


def bytes_sent_in_a_step(layout: GenerationLayout, shape: Shape) -> float:
    """The most that one device sends, in the lowered program. It includes the gather of a round's tokens."""
    with jax.set_mesh(layout.mesh):
        lowered = decode.lower(*GenerationPrograms(layout, shape).for_decode)
    return bytes_in(lowered, layout.mesh.size, trips=1).sum(1).max()


def bytes_held(layout: GenerationLayout, shape: Shape) -> GenerationMemory:
    """Runs a batch's programs on zeros up to its first token, and measures the first device's arrays."""

    def zeros(x: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.device_put(np.zeros(x.shape, x.dtype), x.sharding)

    def size(tree: object) -> int:
        return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))

    programs = GenerationPrograms(layout, shape)
    stored = jax.tree.map(zeros, programs.stored)
    *_, samples, rules = programs.for_decode
    with jax.set_mesh(layout.mesh):
        batch = layout.prefill_model(shape).layout.distribute(padded_batch([np.zeros(1, np.int32)], shape))
        prompts, logits = prefill(layout, shape._replace(samples=0, new_tokens=0), stored, batch)
        state, _ = begin(layout, shape, prompts, logits, samples, rules)
        weights = decoding_weights(layout, stored)
    return GenerationMemory(size(weights), size(prompts.states), size(state.answers), working=0)
