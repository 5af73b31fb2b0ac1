"""Fits a static layout to a user's mesh, whose axes may have any names."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxcp._compat import axes_taken_by_vmap
from jaxcp._errors import InputError
from jaxcp.attn.orders import TokenOrder, check_devices
from jaxcp.attn.placement import USUAL_HEAD_AXES, Names, neighbours_along
from jaxcp.kernels.operation import Replicas
from jaxcp.models.architecture import Architecture
from jaxcp.models.execution import Execution
from jaxcp.models.visibility import CAUSAL, MaskKind
from jaxcp.parallel.config import check_model_fits
from jaxcp.parallel.sharding import FSDP, PIPELINE, SEQUENCE, MeshAxes, size_of
from jaxcp.parallel.static import StaticLayout, Workload, static_layout

NO_MESH = AbstractMesh((), ())


@dataclass(frozen=True)
class Parallelism:
    """How the user has asked for a loaded model to be run."""

    mesh: Mesh | None = None  # None is the mesh that each call finds
    axis: Names = (SEQUENCE,)
    tensor_axis: str | None = None
    execution: Execution = Execution()

    def axes_of(self, mesh: Mesh | AbstractMesh, architecture: Architecture) -> MeshAxes:
        """Gives each axis of the mesh its job, except those that the caller's `shard_map` or `vmap` has taken.

        An axis that has no other job splits the rows. Those whose names stand for a part of the model split the stored
        weights too.
        """
        free = [name for name in mesh.axis_names if name not in (*mesh.manual_axes, *axes_taken_by_vmap())]
        for name in filter(None, (*self.axis, self.tensor_axis)):
            if name not in mesh.axis_names and mesh.size > 1:
                remedy = "add it, with size 1 if it is to split nothing, or pass another as axis or tensor_axis"
                raise ValueError(f"the mesh {dict(mesh.shape)} has no axis {name!r}; {remedy}.")
            if name in mesh.axis_names and name not in free:
                raise ValueError(
                    f"the model splits its work over the mesh axis {name!r} by itself, but a shard_map or vmap around "
                    "it has taken that axis; call the model outside, with whole rows."
                )
        others = [name for name in free if name not in self.axis]
        tensor = self._tensor_axes(mesh, others, architecture)
        batch = [name for name in others if name not in tensor]
        fsdp = tuple(name for name in batch if name in (FSDP, PIPELINE, *USUAL_HEAD_AXES))
        return MeshAxes(
            data=tuple(name for name in batch if name not in fsdp),
            pipeline=(),
            fsdp=fsdp,
            tensor=tensor,
            sequence=tuple(name for name in self.axis if name in free),
        )

    def _tensor_axes(self, mesh: Mesh | AbstractMesh, names: list[str], architecture: Architecture) -> Names:
        """A named axis must divide the model. By default it takes the first with a usual name that does."""
        for name in names:
            if name == self.tensor_axis or (self.tensor_axis is None and name in USUAL_HEAD_AXES):
                with _naming_arguments() if self.tensor_axis else contextlib.suppress(InputError):
                    check_model_fits(architecture, pipeline=1, fsdp=1, tensor=mesh.shape[name])
                    return (name,)
        return ()

    def layout(
        self,
        mesh: Mesh | AbstractMesh,
        architecture: Architecture,
        dtype: str,
        length: int,
        mask_kind: MaskKind = CAUSAL,
        order: TokenOrder | None = None,
    ) -> StaticLayout:
        """Returns the layout of rows of `length`. It keeps the `order` that the caller's tokens are in, if any."""
        axes = self.axes_of(mesh, architecture)
        devices = size_of(mesh, axes.sequence)
        if order:
            check_devices("tokens", order, devices, self.axis)
        if self.execution.gradient_dtype != "float32" and size_of(mesh, axes.storage) == 1:
            raise ValueError("gradient_dtype has no effect, since this mesh splits no weights; leave it out.")
        neighbours = neighbours_along(axes.sequence, self.mesh or mesh)
        workload = Workload(architecture, length, dtype, self.execution, mesh, neighbours, mask_kind, axes)
        # The caller's `shard_map`, or `jit` without a mesh, may repeat the whole call on several devices.
        replicas = Replicas(may_be_hidden=jax.device_count() > 1 if mesh.empty else bool(mesh.manual_axes))
        with _naming_arguments():
            return static_layout(workload, order.kind if order else workload.best_order(may_deal=False), replicas)


@contextlib.contextmanager
def _naming_arguments() -> Iterator[None]:
    """The checks name a config's keys, such as `train.head_tile`. The arguments of `load` have no section."""
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"\b(train|parallel)\.(?=\w)", "", str(error))) from None
