"""Tells a text file that jaxcp wrote, and may replace, from one that a user has written or edited.

Such a file holds the digest of the rest of its text, in a comment.
"""

import hashlib
import re

from jaxcp._errors import InputError
from jaxcp.storage.files import Location, read_text

SIGNATURE = "jaxcp's digest of this file:"  # the digest follows these words
_SIGNED = re.compile(rf"(.*{SIGNATURE}) ([0-9a-f]{{16}})(.*)", re.DOTALL)


def signed(text: str) -> str:
    """Puts the digest after the last `SIGNATURE` in the text."""
    before, _, after = text.rpartition(SIGNATURE)
    return f"{before}{SIGNATURE} {hashlib.sha256(text.encode()).hexdigest()[:16]}{after}"


def is_signed(text: str) -> bool:
    """Whether the text is just as `signed` returned it."""
    found = _SIGNED.fullmatch(text)
    return bool(found and signed(found[1] + found[3]) == text)


def is_signed_file(path: Location) -> bool:
    """A link is a user's, wherever it leads."""
    try:
        return path.is_file() and not path.is_symlink() and is_signed(read_text(path))
    except InputError:
        return False
