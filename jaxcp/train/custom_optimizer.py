"""Makes any optax transformation the `Optimizer` of a run, or refuses it with the reason.

The transformation gets the tree that `layerwise.py` describes. Its state may be any pytree, so a run holds only that
tree's arrays, in a list. Sharding, offloading, checkpoints and checksums then need to know no other kind of node.

A schedule-free optimizer (Defazio et al. 2024, arXiv 2405.15682) has two sets of weights. The gradients are taken at
`y = b1 * x + (1 - b1) * z`, where `z` is in its state, but `x` is the result. A run's weights are `x`, so its held-out
scores, checkpoints and exports are those of the result, and each step computes `y`.
"""

import math
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.tree_util import DictKey, GetAttrKey, keystr

from jaxcp._errors import InputError
from jaxcp.models.decoder import Weights
from jaxcp.models.lora import Path
from jaxcp.objectives.fingerprint import digest, program_digest
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.runs.settings import Settings
from jaxcp.train.config import Config, with_overrides
from jaxcp.train.layerwise import Layerwise

Node = TypeVar("Node", bound=tuple[Any, ...])

_NEEDS_THE_LOSS = "evaluates the loss again within an update, but a step evaluates it once"
_LINE_SEARCH = f"has a line search, which {_NEEDS_THE_LOSS}; remove it, as in optax.lbfgs(rate, linesearch=None)"
# Each of these is known by a node of its state.
_REFUSED = {
    optax.ScaleByZoomLinesearchState: _LINE_SEARCH,
    optax.ScaleByBacktrackingLinesearchState: _LINE_SEARCH,
    optax.contrib.HutchinsonState: f"estimates the Hessian, which {_NEEDS_THE_LOSS}; choose another",
    optax.contrib.SAMState: (
        f"is SAM, which either leaves perturbed weights in checkpoints or {_NEEDS_THE_LOSS}; pass its outer optimizer"
    ),
    optax.LookaheadState: "is lookahead, which needs a pair of fast and slow models; pass its fast optimizer",
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "is DP-SGD, which needs each sample's gradient, but a step computes only their mean; choose another"
    ),
}
# In these fields of their states, `inject_hyperparams`, Muon and schedule-free keep the numbers that they were given.
_HYPERPARAMETERS = {GetAttrKey("hyperparams"), GetAttrKey("ns_coeffs"), GetAttrKey("b1")}
_LEARNING_RATE = GetAttrKey("hyperparams"), DictKey("learning_rate")


class CustomState(NamedTuple):
    arrays: list[Array]  # the leaves of the transformation's state that are not empty; a PRNG key is its raw data
    updates: optax.ScaleByScheduleState  # it comes last, where `updates_made` reads it


class CustomOptimizer:
    """A user's transformation as an `Optimizer`. It reads only the weights' shapes and shardings from `sharded`."""

    stays_finite = False
    is_elementwise = False

    def __init__(self, transformation: optax.GradientTransformation, config: Config, sharded: ShardedModel) -> None:
        if isinstance(transformation, optax.MultiSteps):  # it takes extra arguments, though its class does not say so
            transformation = optax.GradientTransformationExtraArgs(transformation.init, transformation.update)
        self._transformation = optax.with_extra_args_support(transformation)
        self._layerwise = Layerwise(sharded)
        self._state, self._fingerprint = self._traced()
        self._leaves = jax.tree.leaves_with_path(self._state)
        rates = [keys for keys, x in self._leaves if keys[-2:] == _LEARNING_RATE and not x.ndim]
        self._rate_keys = rates[0] if len(rates) == 1 else None
        self._is_schedule_free = bool(_nodes(self._state, optax.contrib.ScheduleFreeState))

        def placed(keys: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            x = jax.eval_shape(jax.random.key_data, x) if _is_key(x) else x
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._layerwise.sharding_of(keys, x.shape))

        arrays: list[Any] = [placed(keys, x) for keys, x in self._leaves if x.size]
        count = placed((), jax.ShapeDtypeStruct((), jnp.int32))
        self.abstract_state = CustomState(arrays, optax.ScaleByScheduleState(count))
        self._check_muon()
        self._check_suits(config)

    @property
    def bytes_per_device(self) -> int:
        """It counts the state, and the second set of weights that a schedule-free step holds throughout."""
        held = [*self.abstract_state.arrays, *(self._layerwise.shapes.values() if self._is_schedule_free else ())]
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in held)

    def as_settings(self) -> Settings:
        """Returns digests of the state's shapes and of the update's code. Neither depends on the layout."""
        structure = (f"{keystr(keys)} {x.dtype} {x.shape}" for keys, x in self._leaves)
        return {
            "optimizer.name": "custom",
            "optimizer.state": digest(*structure)[:16],
            "optimizer.fingerprint": self._fingerprint,
        }

    def describe(self) -> str:
        rate = "" if self._rate_keys else "; optax.inject_hyperparams would let the run log its learning rate"
        return f"your own optimizer, which holds {self.bytes_per_device / 2**20:,.1f} MiB on each device{rate}"

    def init(self, weights: Weights) -> CustomState:
        state = self._transformation.init(self._layerwise.split(weights))
        return CustomState(self._arrays_of(state), optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)))

    def with_given_hyperparameters(self, state: CustomState, weights: Weights) -> CustomState:
        """Replaces the hyperparameters in a checkpoint's state, which would otherwise override the ones given now."""
        paths = [keys for keys, x in self._leaves if x.size]
        indices = [index for index, keys in enumerate(paths) if _HYPERPARAMETERS.intersection(keys)]

        def given(weights: Weights) -> list[Array]:
            fresh = self.init(weights).arrays
            return [fresh[index] for index in indices]

        arrays = list(state.arrays)
        for index, x in zip(indices, jax.jit(given)(weights), strict=True):
            arrays[index] = jax.device_put(x, arrays[index].sharding)
        return state._replace(arrays=arrays)

    def differentiated(self, state: CustomState, weights: Weights) -> Weights:
        if not self._is_schedule_free:
            return weights
        return self._layerwise.joined(_y_of(self._layerwise.split(weights), self._state_of(state)), weights)

    def update(
        self, state: CustomState, weights: Weights, gradients: Weights, loss: Array
    ) -> tuple[Weights, CustomState]:
        split = self._layerwise.split
        tree, inner = self._updated(self._state_of(state), split(weights), split(gradients), loss)
        counter = optax.ScaleByScheduleState(state.updates.count + 1)
        return self._layerwise.joined(tree, weights), CustomState(self._arrays_of(inner), counter)

    def must_be_finite(self, before: CustomState, after: CustomState) -> list[Array]:
        """What was finite must stay so. Only a scalar, such as the best loss so far, may become infinite."""

        def checked(old: Array, new: Array) -> Array:
            may_be_any = ~jnp.isfinite(old) if new.ndim else ~jnp.isfinite(old) | jnp.isinf(new)
            return jnp.where(may_be_any, 0, new)

        pairs = zip(before.arrays, after.arrays, strict=True)
        return [checked(old, new) for old, new in pairs if jnp.issubdtype(new.dtype, jnp.inexact)]

    def learning_rate(self, state: CustomState) -> Array | None:
        """The rate is known if `optax.inject_hyperparams` holds exactly one."""
        return dict(jax.tree.leaves_with_path(self._state_of(state)))[self._rate_keys] if self._rate_keys else None

    def _updated(
        self, state: optax.OptState, weights: Weights, gradients: Weights, loss: Array
    ) -> tuple[Weights, optax.OptState]:
        weights = _y_of(weights, state)
        updates, state = self._transformation.update(gradients, state, weights, value=loss)
        return _x_of(optax.apply_updates(weights, updates), state), state

    def _arrays_of(self, state: optax.OptState) -> list[Array]:
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(self._state), strict=True)
        return [jax.random.key_data(x) if _is_key(like) else jnp.array(x, like.dtype) for x, like in pairs if like.size]

    def _state_of(self, state: CustomState) -> optax.OptState:
        arrays = iter(state.arrays)

        def leaf(like: jax.ShapeDtypeStruct) -> Array:
            if not like.size:
                return jnp.zeros(like.shape, like.dtype)
            return jax.random.wrap_key_data(next(arrays), dtype=like.dtype) if _is_key(like) else next(arrays)

        return jax.tree.map(leaf, self._state)

    def _traced(self) -> tuple[optax.OptState, str]:
        """Returns the shapes of the state, and a digest of what the transformation computes on no particular mesh.

        The types are those after an update, which may have widened the ones that the state began with.
        """
        shapes = self._layerwise.shapes
        weights = unflatten_dict({path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in shapes.items()})
        loss = jax.ShapeDtypeStruct((), jnp.float32)
        try:
            init, first = jax.make_jaxpr(self._transformation.init, return_shape=True)(weights)
            for kind, reason in _REFUSED.items():
                if _nodes(first, kind):
                    raise InputError(f"the optimizer {reason}.")
            update, (updated, state) = jax.make_jaxpr(self._updated, return_shape=True)(first, weights, weights, loss)
        except InputError:
            raise
        except Exception as error:  # the user's code may raise anything
            example = max(shapes, key=lambda path: path[0] == "layers")
            fault = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
            raise InputError(
                f"the optimizer fails on this model ({fault}). Its update must run under jax.jit, given the gradients, "
                "its state, the weights and the loss as `value`. The weights are nested dicts with the keys "
                f"{sorted(weights)}, and one is weights{_in_brackets(example)}; give any mask or labels as a function "
                "of that tree."
            ) from error
        for name, before, after in ("a weight", weights, updated), ("its state", first, state):
            if _shapes_of(before) != _shapes_of(after):
                raise InputError(
                    f"the optimizer's update changes the structure or a shape of {name}, but one compiled step serves "
                    "the whole run; make init and update agree with each other and with the weights."
                )
        return state, digest(program_digest(init), program_digest(update))[:16]

    def _check_muon(self) -> None:
        """By its own rule, `optax.contrib.muon` would leave nearly all of an MoE model to Adam."""
        for partition in _nodes(self._state, optax.PartitionState):
            if partition.inner_states.keys() != {"muon", "adam"}:
                continue
            for keys, _ in jax.tree.leaves_with_path(partition.inner_states["adam"]):
                path = self._layerwise.weight_of(keys)
                if path and "experts" in path and self._layerwise.shapes[path].ndim == 3:
                    raise InputError(
                        f"the optimizer's Muon leaves weights{_in_brackets(path)} to Adam, since that array holds the "
                        "matrices of all experts; pass muon_weight_dimension_numbers, with MuonDimensionNumbers(-2, "
                        "-1) for such arrays, or give the experts a label of their own in optax.partition."
                    )

    def _check_suits(self, config: Config) -> None:
        is_offloaded = config.train.offload_optimizer
        if is_offloaded and not any(x.ndim for x in self.abstract_state.arrays):
            raise InputError("train.offload_optimizer=true has no effect on an optimizer with no moments; remove it.")
        if is_offloaded and self._is_schedule_free:
            raise InputError(
                "train.offload_optimizer=true cannot serve a schedule-free optimizer, whose state the forward pass "
                "needs too; remove it."
            )
        if config.objective.samples_answers and self._is_schedule_free:
            raise InputError(
                "a schedule-free optimizer takes its gradients at other weights than those that write the answers, "
                f"but {config.objective.reason_to_sample} needs the same for both; choose another optimizer."
            )


def refuse_optimizer_keys(config: Config) -> None:
    """The user's optimizer replaces the config's section. Its defaults may depend on the objective."""
    defaults = with_overrides(config, ["optimizer=null"]).optimizer
    if given := [f"optimizer.{key}={value}" for key, value in config.optimizer if value != getattr(defaults, key)]:
        raise InputError(
            f"{', '.join(given)} would have no effect, since the optimizer that you passed is the whole update; "
            "build that into it, and remove the config's section or add the override optimizer=null."
        )


def _nodes(state: optax.OptState, kind: type[Node]) -> list[Node]:
    """Lists the nodes of this kind, from the outermost in."""
    found = [x for x in jax.tree.leaves(state, lambda x: isinstance(x, kind)) if isinstance(x, kind)]
    return found + [inner for node in found for inner in _nodes(tuple(node), kind)]


def _averaged(state: optax.OptState) -> Iterator[tuple[Path, Array, Array]]:
    """Yields the path, `z` and `b1` of each weight that a schedule-free optimizer has."""
    for node in _nodes(state, optax.contrib.ScheduleFreeState):
        yield from ((path, z, node.b1) for path, z in flatten_dict(node.z).items() if jax.tree.leaves(z))


def _y_of(weights: Weights, state: optax.OptState) -> Weights:
    """Turns a schedule-free optimizer's `x` into its `y`. Other weights stay as they are, here and in `_x_of`."""
    x = flatten_dict(weights)
    return unflatten_dict(x | {path: x[path] + (1 - b1) * (z - x[path]) for path, z, b1 in _averaged(state)})


def _x_of(weights: Weights, state: optax.OptState) -> Weights:
    y = flatten_dict(weights)
    return unflatten_dict(y | {path: y[path] + (1 - b1) / b1 * (y[path] - z) for path, z, b1 in _averaged(state)})


def _is_key(x: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _shapes_of(tree: Any) -> list[tuple[jax.tree_util.KeyPath, tuple[int, ...]]]:
    return [(keys, x.shape) for keys, x in jax.tree.leaves_with_path(tree)]


def _in_brackets(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)
