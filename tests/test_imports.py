import ast
import re
import subprocess
import sys
from pathlib import Path

import jaxcp

ROOT = Path(__file__).parents[1]


def parts_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("jaxcp."))


def test_each_part_imports_only_from_those_above_it_in_the_manual():
    """Helpers, whose names start with an underscore, are above all."""
    order = re.findall(r"^\| `(\w+)/?` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE)

    def rank(part):
        return -1 if part.startswith("_") else order.index(part)

    upward = {
        (path.relative_to(ROOT).as_posix(), imported)
        for path in (ROOT / "jaxcp").rglob("*.py")
        for imported in parts_imported_by(path)
        if rank(imported) > rank(path.relative_to(ROOT).parts[1].removesuffix(".py"))
    }
    entries = {("jaxcp/__init__.py", part) for part in ("attn", "ops", "parallel")} | {
        ("jaxcp/train/__main__.py", "cli")
    }
    entries.add(("jaxcp/_schema.py", "storage"))  # to read a YAML file
    assert upward == entries | {("jaxcp/__main__.py", "cli"), ("jaxcp/hf/__init__.py", "runtime")}


def test_no_test_imports_a_benchmark():
    """What both measure with is in tests/instruments. The pattern also finds code that a test hands to a process."""
    pattern = re.compile(r"\b(from|import) benchmarks\b")
    assert [path for path in (ROOT / "tests").rglob("*.py") if pattern.search(path.read_text("utf-8"))] == []


def test_every_public_name_is_there():
    assert [getattr(jaxcp, name).__name__ for name in jaxcp.__all__] == jaxcp.__all__


def test_help_needs_no_jax():
    code = "import sys; sys.modules['jax'] = None; from jaxcp.cli import app; app(['train', '--help'])"
    assert "--config FILE" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
