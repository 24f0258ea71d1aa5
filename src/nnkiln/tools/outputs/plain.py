"""Values as JSON can hold them."""

import math
from typing import Any


def finite(value: Any) -> Any:
    """`value` with a string for each infinity and NaN, which JSON has no number for."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
