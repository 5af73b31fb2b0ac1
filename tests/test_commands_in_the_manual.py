"""What the manual and the messages tell users to type must work."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_python_runs_the_package_as_the_command():
    result = subprocess.run([sys.executable, "-m", "jaxcp", "data", "--help"], capture_output=True, text=True)
    assert "Usage: python -m jaxcp data" in result.stdout, result.stderr


def test_the_readme_activates_the_environment_before_it_runs_the_bare_command():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert "source .venv/bin/activate" in readme[: re.search("^jaxcp ", readme, re.MULTILINE).start()]


def test_nothing_says_to_install_the_project_by_name():
    """It is on no index, so that would fail, or fetch a stranger's package. With a git URL, pip asks no index."""
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("train/*"), *ROOT.glob("jaxcp/**/*.py")]
    files.append(ROOT / "benchmarks/README.md")
    texts = {file: file.read_text("utf-8").replace("jaxcp[torch] @ git+", "") for file in files}
    assert [file for file, text in texts.items() if re.search(r"jaxcp\[|install '?jaxcp\b", text)] == []
