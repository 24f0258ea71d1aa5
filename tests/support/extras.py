"""Packages that only some tests need. CI installs them all, so there a missing one fails rather than skips."""

import importlib.util
import os
from pathlib import Path

import pytest


def folder_of(package, extra="nnapi-clients"):
    spec = importlib.util.find_spec(package)
    if spec is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{package} is missing: pip install -e '.[{extra}]'")
    return Path(spec.origin).parent
