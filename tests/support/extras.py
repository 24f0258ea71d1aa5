"""Packages that only some tests need. CI installs them all, so there a missing one fails rather than skips."""

import importlib.util
from pathlib import Path

from support.needs import require


def folder_of(package, extra="nnapi-clients"):
    spec = importlib.util.find_spec(package)
    require(spec, f"{package} is missing: pip install -e '.[{extra}]'")
    return Path(spec.origin).parent
