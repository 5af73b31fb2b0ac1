"""`python -m benchmarks.same_code`, on a copy of the package."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxcp
from benchmarks import same_code
from benchmarks.gpu_code import plain_hlo
from tests.gpu_compile.conftest import cuda_compiler, source_lines  # noqa: F401
from tests.gpu_compile.test_ring_hop import PROGRAM


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of jaxcp, committed in a repository of its own, which is the working directory."""
    shutil.copytree(Path(jaxcp.__file__).parent, tmp_path / "jaxcp", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Start"]):
        subprocess.run(["git", *command], check=True)
    return tmp_path / "jaxcp"


def replace_in(folder, old, new):
    """It also moves every line of the files that it changes."""
    files = [path for path in folder.rglob("*.py") if old in path.read_text()]
    assert files
    for path in files:
        path.write_text("# A new first line.\n" + path.read_text().replace(old, new))


@pytest.mark.slow
def test_a_rename_is_the_same_code_and_a_changed_constant_is_not(package, monkeypatch, capsys):
    code_of = same_code.code_of
    with same_code.source_of("HEAD") as source:
        committed = code_of(source, "causal", dim=64)
    monkeypatch.setattr(same_code, "code_of", lambda at, *rest: code_of(at, *rest) if at == Path.cwd() else committed)
    monkeypatch.setattr(sys, "argv", ["same_code", "HEAD", "--problems", "causal", "--dim", "64"])

    replace_in(package / "attn/kernels", '"jaxcp_', '"jaxcp_renamed_')
    replace_in(package, "_attend_shard", "_attend_on_one_device")
    assert (same_code.main(), capsys.readouterr().out) == (0, "causal: same\n")

    replace_in(package / "attn", "head_dim**-0.5", "head_dim**-0.25")
    assert same_code.main() == 1
    assert "jaxcp_forward" in capsys.readouterr().out


def test_an_unknown_commit_is_refused(package, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["same_code", "nonesuch"])
    with pytest.raises(SystemExit, match="2"):
        same_code.main()
    assert "'nonesuch' must be a commit" in capsys.readouterr().err


def test_xla_operations_are_compared_without_their_names():
    assert plain_hlo(PROGRAM.replace("state", "carry").replace("run", "go")) == plain_hlo(PROGRAM)
    for old, new in [(" add(", " multiply("), ("copy(%arrived)", "copy(%state)"), ("{1,0}", "{0,1}")]:
        assert plain_hlo(PROGRAM.replace(old, new)) != plain_hlo(PROGRAM)
