import shutil

import pytest

from tests.hf.helpers import TEXT, tiny_model, tiny_tokenizer, train


@pytest.fixture(scope="session")
def extended(tmp_path_factory):
    """Makes a folder with a Gemma 3 in `base`, a `run` that extends its context with YaRN for 4 steps, and a book."""
    folder = tmp_path_factory.mktemp("extended")
    (folder / "book.txt").write_text(TEXT)
    model = tiny_model("gemma3", rope_scaling=None, num_hidden_layers=2, hidden_size=256, intermediate_size=256)
    model.generation_config.update(do_sample=True, temperature=0.5, max_length=32)
    model.config.note = "a key of the source's own"
    model.save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    return folder, train(folder)


@pytest.fixture
def here(folder, tmp_path, monkeypatch):
    """Works in a copy of the `folder` that the test's own file makes."""
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
