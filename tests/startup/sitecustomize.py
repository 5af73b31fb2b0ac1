"""Makes the Python processes that tests start cheaper. tests/conftest.py puts this folder on their path.

Tests that run jaxcp exactly as a user does leave the variable below out, with `users_environment`.
"""

import atexit
import gc
import os
import sys

if os.environ.get("TESTS_START_QUICKLY"):
    gc.set_threshold(200_000)  # imports and tracing make many objects, and few of them are garbage
    atexit.register(gc.freeze)  # or Python searches all of them again as it exits
    # The trainer needs no torch, but tensorboardX imports it wherever it is installed.
    if {"train", "jaxcp.train"} & set(sys.orig_argv):
        sys.modules["torch"] = None
