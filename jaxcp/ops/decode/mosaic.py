"""The decode kernel for NVIDIA GPUs from Ampere on, in the Mosaic GPU lowering of Pallas. It launches `program`."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._arrays import ceil_div, pad_to_multiple, vary_together
from jaxcp._compat import mosaic_call
from jaxcp.attn.kernels.contract import AttentionOutput
from jaxcp.kernels.cards import HOPPER, Capability, Device, needs_mosaic_products, nvidia_capability
from jaxcp.kernels.mosaic.basics import WARPGROUP, interpreter_if
from jaxcp.kernels.operation import Backend
from jaxcp.ops.decode.contract import CachedKeys, DecodeCall, DecodeKernel
from jaxcp.ops.decode.program import BLOCK, Inputs, Program, Results
from jaxcp.ops.decode.settings import LONGEST_STEP, MOST_COLUMNS, ROWS, head_multiple, parts_for, setting_for


@dataclass(frozen=True)
class MosaicKernel(DecodeKernel):
    """Flash decoding. The shapes fix the number of parts, and each row's range decides which keys a part takes."""

    name: ClassVar[str] = "mosaic"
    slot_multiple: ClassVar[int] = LONGEST_STEP

    capability: Capability = HOPPER

    @partial(jax.jit, static_argnames=("self", "call"))
    def attend(self, q: Array, keys: CachedKeys, call: DecodeCall) -> AttentionOutput:
        rows, kv_heads, queries, _ = q.shape
        slots = keys.k.shape[3]
        if slots % self.slot_multiple:
            raise ValueError(f"the cache has {slots} slots, but the kernel needs a multiple of {self.slot_multiple}.")
        setting = setting_for(self.capability, call, queries)
        assert setting is not None
        parts = parts_for(self.capability, setting, rows * kv_heads, slots)
        blocks = parts * rows * kv_heads * setting.tiles

        padded_q = lax.collapse(pad_to_multiple(q, setting.padded_queries, axis=2), 0, 3)
        inputs = Inputs(
            q=jnp.pad(padded_q, ((0, ROWS - setting.group_size), (0, 0))),
            matrices=tuple(lax.collapse(x, 0, 3) for x in (keys.k, keys.v) if x is not None),
            layer=jnp.int32(keys.layer)[None],
            start=jnp.int32(keys.start),
            stop=jnp.int32(keys.stop),
        )
        shapes = Results(
            out=jax.ShapeDtypeStruct((blocks, setting.groups, setting.group_size, call.value_dim), jnp.float32),
            lse=jax.ShapeDtypeStruct((blocks, setting.warpgroups, ROWS), jnp.float32),
        )
        found = mosaic_call(
            Program(self.capability, call, setting, kv_heads, parts),
            vary_together(inputs),
            shapes,
            mesh=plgpu.Mesh(
                grid=(blocks,),
                grid_names=(BLOCK,),
                num_threads=setting.warpgroups,
                thread_name=WARPGROUP,
                kernel_name="jaxcp_decode",
            ),
            compiler_params=plgpu.CompilerParams(
                approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
            interpret=interpreter_if(self.interpret),
        )

        shape = parts, rows, kv_heads, setting.padded_queries
        out = found.out.reshape(*shape, call.value_dim)
        lse = found.lse[:, : setting.groups, : setting.group_size].reshape(shape)
        return vary_together((AttentionOutput(out[:, :, :, :queries], lse[..., :queries]), inputs))[0]


def _obstacle(device: Device, call: DecodeCall) -> str | None:
    capability = nvidia_capability(device)
    if (why := needs_mosaic_products(device)) or capability is None:
        return why
    if call.dtype not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16, not {call.dtype}"
    most = 2 * MOST_COLUMNS if capability == HOPPER else MOST_COLUMNS
    if call.value_dim > most:
        return f"needs values of at most {most} dims on {device.device_kind}, not {call.value_dim}"
    multiple = head_multiple(capability, call)
    if call.dim % multiple or call.value_dim % (multiple * ceil_div(call.value_dim, MOST_COLUMNS)):
        return f"cannot tile head dims of {call.dim} and {call.value_dim} on {device.device_kind}"
    if setting_for(capability, call, queries=2 * ROWS) is None:
        return f"has too little shared memory for head dims of {call.dim} and {call.value_dim} on {device.device_kind}"
    return None


BACKENDS = {"mosaic": Backend(_obstacle, make=lambda capability, _: MosaicKernel(capability=capability))}
