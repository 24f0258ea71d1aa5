"""The one way by which text from a model may reach generated source."""

import string

# No `*` or `/` ends a comment, no `?` starts a trigraph, and no `%` is a format.
_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:;()[]+-=").encode())


def quoted(text: str) -> str:
    """`text` as a string literal of its UTF-8 bytes, on one line of ASCII that is just as safe inside a comment."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'
