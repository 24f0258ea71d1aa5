"""Text from a file, made safe to show in a terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")  # and those that reorder text


def spelled_out(text: str) -> str:
    """`text` with an escape sequence, as Python writes them, for each control character."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
