"""Identifies an objective by what it computes, so that a resume notices another loss.

JAX traces the loss and its gradient, and each value of that program gets a digest of its operation and of its inputs'
digests. Everything that reaches the result is thereby covered, wherever Python keeps it: in the function's code, in a
helper, a closure, a `partial` or the fields of an object. Nothing else is, so names, comments, files, further metrics
and a counter of calls may change.
"""

import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.sharding import AbstractMesh, Mesh, Sharding

from jaxcp.objectives import Objective, Targets, evaluate

# These operations only wrap a piece of the program. The gradient is taken already, so a custom rule has done its work.
_WRAPPERS = {"jit", "closed_call", "remat", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def fingerprint(objective: Objective, entries: int, samples: int) -> str:
    """Returns a digest of the loss and its gradient, for a step with room for so many `entries` and `samples`."""

    def loss(step: dict[str, Any], log_probs: Array) -> Array:
        targets = Targets(step["is_target"], step["columns"], step["reference"], step["samples"], samples)
        return evaluate(objective, log_probs, targets)[0]

    floats = jax.ShapeDtypeStruct((entries,), jnp.float32)
    step = {
        "is_target": floats.update(dtype=bool),
        "columns": dict.fromkeys(objective.columns, floats),
        "reference": floats if objective.uses_reference else None,
        "samples": floats.update(dtype=jnp.int32),
    }
    program = jax.make_jaxpr(jax.value_and_grad(loss, argnums=1))(step, floats)
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path((step, floats))]
    return digest(*_results(program, names))[:16]


def program_digest(program: ClosedJaxpr | Jaxpr) -> str:
    """Returns a digest of what a traced function computes from its arguments."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    return digest(*_results(program, [f"argument {number}" for number in range(len(jaxpr.invars))]))


def _results(program: ClosedJaxpr | Jaxpr, inputs: Sequence[str]) -> list[str]:
    """Returns the digest of each of the program's results, given those of its inputs."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    digests = dict(zip(jaxpr.invars, inputs, strict=True))
    digests |= zip(jaxpr.constvars, map(_of_array, getattr(program, "consts", ())), strict=True)

    def read(value: Any) -> str:
        dtype = getattr(value.aval, "dtype", None)
        return _of_array(np.asarray(value.val, dtype)) if isinstance(value, Literal) else digests[value]

    for equation in jaxpr.eqns:
        digests |= _written_by(equation, [read(value) for value in equation.invars])
    return [read(value) for value in (*jaxpr.outvars, *filter(_is_ref, jaxpr.invars))]


def _written_by(equation: JaxprEqn, inputs: list[str]) -> dict[Any, str]:
    """Returns the digests of an operation's results, and of the mutable arrays that it may have written to."""
    written = [*equation.outvars, *filter(_is_ref, equation.invars)]
    if equation.primitive.name in _WRAPPERS:
        program = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        return dict(zip(written, _results(program, inputs), strict=True))
    options = {name: _of_option(value) for name, value in equation.params.items()}
    given = [f"{name}={text}" for name, text in sorted(options.items()) if text]
    operation = digest(equation.primitive.name, *given, *inputs)
    return {value: digest(operation, str(number)) for number, value in enumerate(written)}


def _is_ref(value: Any) -> bool:
    return isinstance(value.aval, jax.ref.AbstractRef)


def _of_option(value: Any) -> str:
    """Describes an option of an operation. One that is not set, or that only places arrays on devices, is left out."""
    if value is None or isinstance(value, Sharding | Mesh | AbstractMesh):
        return ""
    if isinstance(value, ClosedJaxpr | Jaxpr):  # the body of a loop or of a branch
        return program_digest(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_of_option, value))})"
    if isinstance(value, Array | np.ndarray):
        return _of_array(value)
    if hasattr(value, "callback_func"):
        return _of_callback(value.callback_func)
    return _ADDRESS.sub("", str(value))


def _of_callback(function: Callable[..., Any]) -> str:
    """JAX does not trace a callback's function, so this takes its bytecode and the numbers that it names."""
    if isinstance(function, partial):
        return digest(_of_callback(function.func), _of_option([function.args, sorted(function.keywords.items())]))
    routine: Any = function if inspect.isroutine(function) else function.__call__  # type: ignore[operator]
    if not hasattr(routine, "__code__"):
        return _of_option(function)
    code = routine.__code__
    named = inspect.getclosurevars(routine)
    fields = getattr(getattr(routine, "__self__", None), "__dict__", {})
    variables = {**named.globals, **named.nonlocals, **fields}
    values = *code.co_consts, *(routine.__defaults__ or ()), *variables.values()
    numbers = [value for value in values if isinstance(value, int | float | np.number | np.ndarray)]
    return digest(code.co_code.hex(), *code.co_names, _of_option(numbers))


def _of_array(x: Any) -> str:
    if isinstance(x, jax.Ref):  # it is state, which the program changes while it runs
        return "a mutable array"
    is_key = isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    x = np.asarray(jax.random.key_data(x) if is_key else x)
    return digest(x.dtype.name, str(x.shape), hashlib.sha256(x.tobytes()).hexdigest())


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
