"""Chooses the folder of JAX's compile cache, and makes sure that all processes read the same one."""

import contextlib
import uuid
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxcp._errors import InputError
from jaxcp.distributed.hosts import Hosts
from jaxcp.storage.files import Location, cache_home, is_url, location, make_folder, reaching

_OPTIONS = "jax_enable_compilation_cache", "jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches"


@contextlib.contextmanager
def restoring_compile_cache() -> Iterator[None]:
    """Undoes at its end what `use_compile_cache` has set."""
    before = {name: jax.config.values[name] for name in _OPTIONS}
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


def use_compile_cache(choice: str | None, output_dir: str, hosts: Hosts) -> None:
    """`choice` is `train.compile_cache`.

    Only process 0 writes the cache. If it then found a program there that the others have to compile, they would wait
    for it to do its part of XLA's autotuning. So a cache that is not shared is turned off.
    """
    with hosts.together():
        folder = _chosen_folder(choice, location(output_dir) if hosts.count > 1 else cache_home())
    folders = hosts.exchange(folder)
    if hosts.count > 1 and any(folders) and not (folder and all(folders) and _is_shared(folder, hosts)):
        hosts.say("note: the processes do not share a compile cache, so none is used; see train.compile_cache.")
        folder = None
    jax.config.update("jax_enable_compilation_cache", folder is not None)
    if folder:
        jax.config.update("jax_compilation_cache_dir", folder)
    # XLA keeps caches of its own in that folder. It cannot open a URL, and their path is a part of each program's key.
    if folder and (is_url(folder) or len(set(folders)) > 1):
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache.reset_cache()  # JAX reads those settings only once


def _chosen_folder(choice: str | None, parent: Location) -> str | None:
    """`auto` follows JAX's own settings, and else makes a folder in `parent`.

    It makes none for a CPU, because a cached program may hold instructions that another machine lacks.
    """
    if choice != "auto":
        return choice and _made(choice)
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if folder := jax.config.values["jax_compilation_cache_dir"]:
        choice = folder
    elif jax.default_backend() == "cpu":
        return None
    else:
        choice = str(parent / "compiled")
    with contextlib.suppress(InputError):
        return _made(choice)
    return None


def _made(choice: str) -> str:
    folder = location(choice)
    try:
        make_folder(folder)
    except OSError as error:
        raise InputError(f"train.compile_cache={choice!r} cannot be made ({error.strerror}); change it.") from None
    return str(folder)


def _is_shared(folder: str, hosts: Hosts) -> bool:
    """Process 0 writes a file in its folder, and each process looks for that file in its own."""
    name = hosts.exchange(f".probe-{uuid.uuid4().hex}")[0]
    probe = location(folder) / name
    with hosts.together(), contextlib.suppress(OSError, InputError), reaching(probe):
        if hosts.is_first:
            probe.write_bytes(b"")
    is_found = False
    with hosts.together(), contextlib.suppress(OSError, InputError), reaching(probe):
        is_found = probe.exists()
    with hosts.together(), contextlib.suppress(OSError, InputError), reaching(probe):
        if hosts.is_first:
            probe.unlink()
    return all(hosts.exchange(is_found))
