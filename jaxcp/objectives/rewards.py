"""Loads the user's reward functions, and calls them as TRL does.

A function is called once for a round of samples, with keywords that each hold a list with one entry for each sample.
It returns one number for each, or None where it does not apply. NaN counts as None.
"""

import asyncio
import contextlib
import importlib
import importlib.machinery
import inspect
import json
import math
import operator
import reprlib
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxcp._errors import InputError, RunError
from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.storage.files import shipped_samples, user_path

# Every call has these keywords, beside the records' columns.
KEYWORDS = "prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"
_RECORDS_NAMED = 64
_OWN_FILES = __file__, contextlib.__file__, importlib.__file__  # their frames are left out of a message
_USERS_FAULTS = Exception, SystemExit  # a function that runs generated code may well meet `sys.exit`


class TrainerState(NamedTuple):
    """The fields of transformers' `TrainerState` by which a reward can follow the run's progress."""

    global_step: int  # the steps that are done
    max_steps: int
    epoch: float


class Rewarded(NamedTuple):
    by_function: dict[str, list[float]]  # one reward for each sample, which is NaN where the function gave None
    totals: list[float]  # the weighted sums; NaN where all functions gave None
    metrics: dict[str, float]  # the means of what the functions gave to `log_metric`
    extras: dict[str, list[Any]]  # what they gave to `log_extra`, as JSON


class _Failure(NamedTuple):
    error: BaseException


class Rewards:
    """The functions of `objective.rewards`. Making this runs their files."""

    def __init__(self, config: ObjectiveConfig) -> None:
        self._entries = config.rewards
        self._weights = np.array(config.reward_weights or [1.0] * len(config.rewards))
        modules = cache(_module)
        self._functions = [_function(entry, modules) for entry in config.rewards]
        names = [entry.rpartition(":")[2] for entry in config.rewards]
        self._names = [
            name if names.count(name) == 1 else entry for name, entry in zip(names, config.rewards, strict=True)
        ]

    def check_keywords(self, columns: Collection[str]) -> None:
        """Refuses a function that needs an argument which no record has."""
        given = dict.fromkeys((*KEYWORDS, *columns))
        for entry, function in zip(self._entries, self._functions, strict=True):
            try:
                inspect.signature(function).bind(**_taken_by(function, given))
            except TypeError as error:
                raise InputError(
                    f"objective.rewards: {entry} cannot be called ({error}). It may take the keywords "
                    f"{', '.join(given)}; correct its arguments, or add the column to the records."
                ) from None

    def __call__(self, keywords: Mapping[str, Any], origins: Sequence[str]) -> Rewarded:
        """`origins` names each sample's record. The asynchronous functions all run at the same time."""
        logged: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = defaultdict(list)
        loggers = {
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: extras[str(column)].extend(values),
        }
        results = [_called(function, {**keywords, **loggers}) for function in self._functions]
        running = {
            index: asyncio.run_coroutine_threadsafe(_awaited(result), self._loop)
            for index, result in enumerate(results)
            if inspect.isawaitable(result)
        }
        for index, future in running.items():
            results[index] = future.result()
        table = np.array(
            [_numbers(result, entry, origins) for result, entry in zip(results, self._entries, strict=True)]
        )
        totals = np.where(np.isnan(table).all(axis=0), np.nan, np.nansum(self._weights[:, None] * table, axis=0))
        return Rewarded(
            by_function=dict(zip(self._names, table.tolist(), strict=True)),
            totals=totals.tolist(),
            metrics={name: sum(values) / len(values) for name, values in logged.items()},
            extras=json.loads(json.dumps(extras, default=str, skipkeys=True)),
        )

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop serves all calls, since a client that a function keeps is bound to the loop of its first use.

        It has its own thread, since in a notebook the main thread runs a loop already.
        """
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop


def _function(entry: str, modules: Callable[[str], ModuleType]) -> Callable[..., Any]:
    source, _, name = entry.rpartition(":")
    if not (source and name):
        raise InputError(f"objective.rewards: {entry!r} must be file.py:function or module:function; correct it.")
    module = modules(source)
    try:
        function = operator.attrgetter(name)(module)
    except AttributeError:
        function = None
    if not callable(function) or inspect.isclass(function):
        defined = [key for key, value in vars(module).items() if getattr(value, "__globals__", None) is vars(module)]
        remedy = f"use one of {', '.join(defined)}" if defined else "define it there"
        raise InputError(f"objective.rewards: {source} has no function {name!r}; {remedy}.")
    return function


def _module(source: str) -> ModuleType:
    """A file can import those beside it, as a script can.

    A module is also sought in the working directory, or in the folder before its name, as in `project/checks.math`.
    """
    if not source.endswith(".py"):
        folder, _, name = source.rpartition("/")
        with _importing(source, user_path(folder).absolute()):
            return importlib.import_module(name)
    path = next((each for each in (user_path(source), *shipped_samples(source)) if each.is_file()), None)
    if path is None:
        raise InputError(f"objective.rewards: {source!r} does not exist; give its path from the working directory.")
    path = path.resolve()
    with _importing(source, path.parent):
        module = ModuleType(_module_name(path))
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # `dataclasses` and `pickle` look a module up there
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _module_name(path: Path) -> str:
    """Returns the name by which a worker process can import the file, unless another module has that name."""
    found = importlib.machinery.PathFinder.find_spec(path.stem)
    is_free = found and found.origin == str(path) and path.stem not in sys.stdlib_module_names
    return path.stem if is_free else f"jaxcp_rewards_{path.stem}"


@contextlib.contextmanager
def _importing(source: str, folder: Path) -> Iterator[None]:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        yield
    except _USERS_FAULTS as error:
        raise InputError(f"objective.rewards: importing {source} raised {_in_words(error)}; correct that.") from error


def _taken_by(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function with no `**kwargs` gets only the keywords that it names."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


def _called(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    try:
        result = function(**_taken_by(function, keywords))
        return list(result) if isinstance(result, Iterator) else result
    except _USERS_FAULTS as error:
        return _Failure(error)


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (*_USERS_FAULTS, asyncio.CancelledError) as error:
        return _Failure(error)


def _numbers(result: Any, entry: str, origins: Sequence[str]) -> list[float]:
    """Checks what a function has returned."""
    subject = f"the reward function {entry}"
    if isinstance(result, _Failure):
        raise RunError(f"{subject} raised {_in_words(result.error)}, {_for_records(origins)}") from result.error
    values = list(result) if _is_list(result) else []
    if len(values) != len(origins):
        found = f"{len(values)} values" if _is_list(result) else reprlib.repr(result)
        raise RunError(
            f"{subject} returned {found} in place of one for each of its {len(origins)} completions, "
            f"{_for_records(origins)}"
        )
    numbers = list(map(_number, values))
    for value, number, origin in zip(values, numbers, origins, strict=True):
        if math.isinf(number):
            raise RunError(
                f"{subject} returned {reprlib.repr(value)} for a completion of {origin}, but a reward must be a finite "
                "number or None."
            )
    return numbers


def _is_list(result: Any) -> bool:
    is_other = isinstance(result, str | bytes | Mapping | Set) or getattr(result, "ndim", 1) == 0
    return isinstance(result, Iterable) and not is_other


def _number(value: Any) -> float:
    """Returns NaN for None, and infinity for anything else that is no number."""
    if value is None:
        return math.nan
    try:
        return math.inf if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # PyTorch raises the last for a tensor of several
        return math.inf


def _for_records(origins: Sequence[str]) -> str:
    records = list(dict.fromkeys(origins))
    more = f" and {len(records) - _RECORDS_NAMED:,} more records" if len(records) > _RECORDS_NAMED else ""
    return f"in the call for {'; '.join(records[:_RECORDS_NAMED])}{more}."


def _in_words(error: BaseException) -> str:
    """Gives the error, and the line of the user's own function or file from which it came."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename not in _OWN_FILES]
    users = [each for each in frames if each.filename == frames[0].filename and not each.filename.startswith("<")]
    place = f" at line {users[-1].lineno} of {users[-1].filename}" if users else ""
    return f"{type(error).__name__} ({str(error)[:500]}){place}"
