"""Spells a run's config as YAML that means the same from any working directory, and on any later day."""

import glob
import importlib.machinery
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from jaxcp.data.config import STANDARD_LIBRARY
from jaxcp.parallel.config import SIZES
from jaxcp.runs.history import Choice
from jaxcp.storage.files import absolute, absolute_if_present, is_url, shipped_samples
from jaxcp.storage.signed import SIGNATURE, signed
from jaxcp.train.config import Config

_PLAIN = re.compile(r"(?!(?i:true|false|yes|no|on|off|y|n|null)$)[A-Za-z_/][\w./-]*", re.ASCII)
_WIDTH = 120


class _Dumper(yaml.SafeDumper):
    """Writes each value so that both jaxcp and other readers of YAML get its type right."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def _text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if _PLAIN.fullmatch(text) else '"')

    def _number(self, number: float) -> yaml.Node:
        """Where no schema gives the type, a number with an exponent would be read as text."""
        return self.represent_scalar("tag:yaml.org,2002:float", np.format_float_positional(number, trim="0"))


_Dumper.add_representer(str, _Dumper._text)
_Dumper.add_representer(float, _Dumper._number)


def as_yaml(values: dict[str, Any], comments: Sequence[str]) -> str:
    """Returns the text of the file, which is signed."""
    lines = [line for comment in comments for line in textwrap.wrap(comment, _WIDTH - 2)]
    heading = "".join(f"# {line}\n" for line in lines)
    body = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    return signed(f"{heading}\n{body}\n# {SIGNATURE}\n")


def exact_values(config: Config, model: Choice, teacher: Choice | None) -> dict[str, Any]:
    """Returns every key with its value. The keys that belong to one start or one process are unset.

    The keys of other objectives are left out. Their defaults depend on the objective, which a copy may change.
    """
    values = config.model_dump(mode="json")
    values["output_dir"] = absolute(config.output_dir)
    values["model"] |= model.model_dump()
    values["objective"] = config.objective.values_read()
    if teacher:
        values["objective"]["teacher"] |= teacher.model_dump()
    if config.objective.rewards:
        values["objective"]["rewards"] = list(map(_exact_reward, config.objective.rewards))
    values["parallel"] |= {name: "auto" for name in SIZES if name not in config.parallel.given}
    values["distributed"] |= dict.fromkeys(["coordinator", "processes", "process"])
    values["train"]["stop_after"] = None
    values["checkpoint"]["allow_changes"] = False
    if config.train.compile_cache != "auto":
        values["train"]["compile_cache"] = _exact_cache(config.train.compile_cache)

    data = values["data"]
    if config.objective.samples_answers and "batch_size" not in config.data.model_fields_set:
        data["batch_size"] = "auto"
    for reading in filter(None, [data, data["held_out"], *data["sources"]]):
        if reading["files"] and reading["files"] != [STANDARD_LIBRARY]:
            reading["files"] = list(map(_exact_files, reading["files"]))
    if data["tokenizer"] not in (None, "bytes"):
        data["tokenizer"] = absolute_if_present(data["tokenizer"])
    data["chat_template"] = data["chat_template"] and absolute(data["chat_template"])
    data["cache_dir"] = _exact_cache(data["cache_dir"])
    return values


def _exact_cache(folder: str | None) -> str | None:
    """A cache changes no result, so a URL that may hold a password or a token is left out."""
    if folder is None or (is_url(folder) and re.search("[@?]", folder)):
        return None
    return absolute(folder)


def _exact_files(entry: str) -> str:
    """A sample that jaxcp ships keeps its name, since the package may move."""
    if (found := absolute_if_present(entry)) != entry or shipped_samples(entry):
        return found
    return absolute(entry, start=Path(glob.escape(str(Path.cwd()))))  # it is a glob


def _exact_reward(entry: str) -> str:
    """A module that was found in the working directory gets that folder in front of its name."""
    source, _, function = entry.rpartition(":")
    if source.endswith(".py"):
        return f"{absolute_if_present(source)}:{function}"
    if "/" in source:
        return f"{absolute(source)}:{function}"
    is_here = importlib.machinery.PathFinder.find_spec(source.partition(".")[0], [str(Path.cwd())])
    return f"{Path.cwd() / source}:{function}" if is_here else entry
