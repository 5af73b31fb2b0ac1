"""Reads quantised checkpoints as plain floats, one tensor at a time.

    fp8     X is E4M3, and `X_scale_inv` or `X_scale` holds a factor for each block of it, for each row, or for all
    mxfp4   `X_blocks` holds two E2M1 values in each byte, and `X_scales` a power of two for each 32 values   (gpt-oss)

MXFP4 is that of the Open Compute Project's Microscaling Formats, version 1.0. Only the weights are read this way: a
model computes in its own `dtype`, so any scales for activations are left out.
"""

import re
import reprlib
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError
from jaxcp.hf.repository import MODELOPT_CONFIG, Repository
from jaxcp.hf.tensors import Tensor
from jaxcp.storage.files import read_json

_METHODS = "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4"
_MODELOPT_ALGORITHMS = "FP8", "NONE"  # with none, only the KV cache is quantised
_FOR_ACTIVATIONS = re.compile(r"\.((activation|input|output|q|k|v|kv|prob)_scale|input_scale_ub)$")
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_PAIR_IN_BYTE = np.stack([_E2M1[np.arange(256) % 16], _E2M1[np.arange(256) // 16]], axis=1)  # the low bits come first
_E8M0_BIAS = 127


def modelopt_quantization(repository: Repository) -> dict[str, Any]:
    """Returns what Model Optimizer's own file says, if there is one, as the key of `config.json` that would say it."""
    if not (found := repository.fetch([MODELOPT_CONFIG])):
        return {}
    return {"quantization_config": _section(read_json(found[0]), "quantization") | {"quant_method": "modelopt"}}


def check_quantization(config: dict[str, Any], origin: str) -> None:
    if config.get("quantization_config") is not None and (found := _not_implemented(config)):
        raise InputError(
            f"{origin}: the weights are quantised with {found}, which is not implemented; use the model's unquantised "
            "weights. Only those in 8-bit floats (E4M3) and gpt-oss's MXFP4 are read."
        )


def _not_implemented(config: dict[str, Any]) -> str | None:
    """Names the setting for which the weights cannot be read, if there is one."""
    settings = _section(config, "quantization_config")
    method = settings.get("quant_method")
    if method not in _METHODS:
        return f"quant_method={reprlib.repr(method)}"
    if method == "modelopt" and str(algorithm := settings.get("quant_algo")).upper() not in _MODELOPT_ALGORITHMS:
        return f"Model Optimizer's quant_algo={reprlib.repr(algorithm)} (see {MODELOPT_CONFIG})"
    if method != "compressed-tensors":
        return None
    for scheme in _schemes(settings):
        if (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
            return f"compressed-tensors in {scheme.get('num_bits')}-bit {scheme.get('type')}s"
    if settings.get("format") not in ("float-quantized", "naive-quantized"):
        return f"compressed-tensors in format={reprlib.repr(settings.get('format'))}"
    if _section(settings, "sparsity_config").get("format", "dense") != "dense":
        return "compressed-tensors and its sparsity_config"
    return "compressed-tensors and its transform_config" if settings.get("transform_config") else None


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := settings.get(key), dict) else {}


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Lists how compressed-tensors stores the weights of each group of layers."""
    groups = _section(settings, "config_groups")
    return [scheme for name in groups if (scheme := _section(_section(groups, name), "weights"))]


def dequantised(tensors: dict[str, Tensor], config: dict[str, Any], origin: str) -> dict[str, Tensor]:
    """Replaces each quantised tensor and its scales with one tensor of floats. It reads nothing yet."""
    if not (settings := config.get("quantization_config")):
        return tensors
    blocks = [scheme["block_structure"] for scheme in _schemes(settings) if scheme.get("block_structure")]
    blocks = blocks or [settings.get("weight_block_size", [128, 128])]
    tensors = {name: x for name, x in tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    for name, x in list(tensors.items()):
        if x.kind == "F8_E4M3" and name in tensors:
            scales = _scales(tensors, name, [f"{name}_scale_inv", f"{name}_scale"], origin)
            block = _block_of(x, scales, blocks, f"{origin}: {name}")
            tensors[name] = Tensor(x.shape, "F32", partial(_from_fp8, x, scales, block))
        elif x.kind == "U8" and name.endswith("_blocks"):
            plain = name.removesuffix("_blocks")
            scales = _scales(tensors, name, [f"{plain}_scales"], origin)
            if scales.kind != "U8" or len(x.shape) != 4 or x.shape != (*scales.shape, 16):
                raise InputError(
                    f"{origin}: {name} is {list(x.shape)} and its scales are {scales.kind}{list(scales.shape)}, but "
                    "MXFP4 has one byte of scale for each block of 16 bytes; fetch the model again."
                )
            experts, outputs, count = scales.shape
            read = partial(_from_mxfp4, tensors.pop(name), scales)
            tensors[plain] = Tensor((experts, 32 * count, outputs), "BF16", read)
    return tensors


def _scales(tensors: dict[str, Tensor], name: str, spellings: list[str], origin: str) -> Tensor:
    for spelling in spellings:
        if spelling in tensors:
            return tensors.pop(spelling)
    raise InputError(
        f"{origin}: {name} is quantised, but its scales {spellings[0]} are missing, or are stored in a way that is not "
        "implemented; use the model's unquantised weights."
    )


def _block_of(x: Tensor, scales: Tensor, blocks: list[Any], origin: str) -> tuple[int, ...]:
    """Returns the size of the block that shares a scale. The last blocks of a matrix may be smaller."""
    if scales.is_float and len(x.shape) >= 2:
        if np.prod(scales.shape) == 1:
            return x.shape[-2:]
        for block in (*blocks, [1, x.shape[-1]]):
            is_pair = isinstance(block, list) and len(block) == 2 and all(isinstance(n, int) and n > 0 for n in block)
            if is_pair and scales.shape == (*x.shape[:-2], *map(ceil_div, x.shape[-2:], block)):
                return tuple(block)
    raise InputError(
        f"{origin} is {list(x.shape)} and its scales are {scales.kind}{list(scales.shape)}, which does not fit "
        f"weight_block_size={reprlib.repr(blocks[0])}, one float for each row, or one for all; use the model's "
        "unquantised weights."
    )


def _from_fp8(x: Tensor, scales: Tensor, block: tuple[int, ...]) -> np.ndarray:
    values = x.read().astype(np.float32)
    factors = np.atleast_2d(scales.read()).astype(np.float32)
    for index, first in enumerate(range(0, x.shape[-2], block[0])):
        by_column = factors[..., index, None, :].repeat(block[1], axis=-1)
        values[..., first : first + block[0], :] *= by_column[..., : x.shape[-1]]
    return values


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> np.ndarray:
    """bfloat16 holds each value exactly. The result is `[experts, inputs, outputs]`, as gpt-oss's plain files are."""
    values = np.empty((*scales.shape[:2], 32 * scales.shape[2]), ml_dtypes.bfloat16)
    for expert, packed, exponents in zip(values, blocks.read(), scales.read(), strict=True):
        powers = exponents[..., None, None].astype(np.int32) - _E8M0_BIAS
        expert[...] = np.ldexp(_PAIR_IN_BYTE[packed], powers).reshape(expert.shape)
    return values.mT
