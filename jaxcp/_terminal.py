"""Prints lines that may quote users' text."""


def printable(text: str) -> str:
    """Control codes are spelled out, so that none takes effect."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(printable(text), flush=True)
