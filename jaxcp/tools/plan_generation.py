"""`jaxcp plan --generate` lists the meshes on which a model can answer some prompts, and ranks them by their time."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxcp._errors import InputError
from jaxcp._terminal import say
from jaxcp.generation.layout import GenerationLayout
from jaxcp.models.architecture import Architecture
from jaxcp.parallel.config import check_model_fits
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.parallel.sharding import DATA, SEQUENCE, TENSOR, placed
from jaxcp.runs.source import open_source
from jaxcp.tools.cluster import MOST_DEVICES, Cluster, Listing, factorings, longest_that, more_devices_that
from jaxcp.tools.generation_estimate import Demand, GenerationEstimate, estimate_generation, on_cards, table_of
from jaxcp.train.config import dtype_for
from jaxcp.train.remat import usable_gib


class _Candidate(NamedTuple):
    mesh: AbstractMesh
    stored_bytes: int  # of the weights that `jaxcp.hf.load` puts on each device
    estimate: GenerationEstimate


def _fitting(architecture: Architecture, dtype: str, demand: Demand, cluster: Cluster) -> Iterator[_Candidate]:
    for data, tensor, context in factorings(cluster.devices, 3):
        if data > demand.prompts or not _splits_by(architecture, tensor):
            continue
        mesh = on_cards(AbstractMesh((data, tensor, context), (DATA, TENSOR, SEQUENCE)), cluster.card)
        layout = GenerationLayout(architecture, dtype, None, Parallelism(mesh))  # type: ignore[arg-type]
        shapes = jax.tree.leaves(placed(layout.model, mesh))
        stored = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in shapes)
        if estimate := estimate_generation(layout, demand, usable_gib(cluster.card) * 2**30 - stored, cluster):
            yield _Candidate(mesh, stored, estimate)


def _splits_by(architecture: Architecture, tensor: int) -> bool:
    try:
        check_model_fits(architecture, pipeline=1, fsdp=1, tensor=tensor)
    except InputError:
        return False
    return True


def report_generation(model: str, dtype: str, demand: Demand, cluster: Cluster, listing: Listing) -> None:
    """With `listing.wants_longest`, the longest prompts that fit take the place of those in `demand`."""
    architecture = open_source(model).architecture.changed(mtp_depth=0)
    dtype = dtype_for(cluster.card.device) if dtype == "auto" else dtype
    known = architecture.max_position_embeddings
    most = math.inf if architecture.rotary_dim else known - demand.max_new_tokens + 1
    if demand.prompt_tokens > most:
        raise InputError(
            f"--prompt-tokens={demand.prompt_tokens} and --max-new-tokens={demand.max_new_tokens} need more positions "
            f"than this {architecture.model_type}'s {known}; lower one of them."
        )

    def fitting(length: int, devices: int = cluster.devices) -> Iterator[_Candidate]:
        return _fitting(architecture, dtype, demand._replace(prompt_tokens=length), cluster._replace(devices=devices))

    longest = longest_that(lambda length: any(fitting(length)), most)
    if listing.wants_longest and longest:
        demand = demand._replace(prompt_tokens=longest)
    length = demand.prompt_tokens
    found = sorted(fitting(length), key=lambda each: each.estimate.seconds)
    needed = cluster.devices if found else more_devices_that(lambda count: any(fitting(length, count)), cluster)
    layouts = [
        {"mesh": dict(each.mesh.shape), **each.estimate.described(each.stored_bytes, listing.confirms)}
        for each in found[: listing.top]
    ]
    limit = usable_gib(cluster.card)
    room = f"{cluster.devices} x {listing.gpu}, with {limit:.0f} GiB each for JAX"
    if listing.as_json:
        whole = {"gpu": listing.gpu, "devices": cluster.devices, "usable_gib": limit, "devices_needed": needed}
        whole |= {"dtype": dtype, "longest_prompt": longest, "layouts": layouts}
        say(json.dumps(whole, indent=2))
    if not found:
        remedy = f"{needed} devices would" if needed else f"nor would {MOST_DEVICES:,} devices"
        shorter = f"these take prompts of up to {longest:,} tokens" if longest else "no shorter one fits these either"
        raise InputError(f"no mesh fits {demand} on {room}; {remedy}, and {shorter}.")
    if listing.as_json:
        return

    say(f"{len(found)} {'mesh fits' if len(found) == 1 else 'meshes fit'} {demand} on {room}.")
    say(f"The type is {dtype}, and the weights are stored in float32. Times are estimates, not measured.")
    say("\n".join(table_of(layouts)))
    for rank, each in enumerate(layouts, 1):
        say(f"{rank}: {_usage(each['mesh'])}")
    if longest:
        say(f"By the estimate, the longest prompt that fits has {longest:,} tokens.")
    if length + demand.max_new_tokens - 1 > known:
        say(f"note: these texts are longer than the model's {known:,} tokens; rope_scaling extends its context.")


def _usage(sizes: dict[str, Any]) -> str:
    """`jaxcp generate` splits only the sequence, and any other mesh is given to `jaxcp.hf.load`."""
    if sizes[DATA] == sizes[TENSOR] == 1:
        return f"jaxcp generate --context {sizes[SEQUENCE]}"
    return f"jaxcp.hf.load with mesh=jax.make_mesh({tuple(sizes.values())}, {tuple(sizes)})"
