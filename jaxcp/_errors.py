"""Failures that the command line reports in a line or two, with no traceback."""

# Exit codes. 75 is the usual one for "try again later".
FAILED, BAD_INPUT = 1, 2
PREEMPTED = STALLED = UNREACHABLE = 75


class InputError(ValueError):
    """A config, file or machine that cannot be used. The message gives the value, the rule and the remedy."""


class RunError(RuntimeError):
    """A run that had to stop. The message says what was kept."""


class UnreachableError(RunError):
    """A bucket, the hub or another service did not answer. The same command may well work later."""


class Interrupted(BaseException):
    """A signal ended the work before the first step, or between two steps."""
