"""Failures that the command line reports in a line or two, with no traceback."""

FAILED, BAD_INPUT, PREEMPTED = 1, 2, 75  # exit codes; the last is the usual one for "try again later"


class InputError(ValueError):
    """A config, file or machine that cannot be used. The message gives the value, the rule and the remedy."""


class RunError(RuntimeError):
    """A run that had to stop. The message says what was kept."""


class Interrupted(BaseException):
    """A signal ended the work before there was a step to save."""
