"""Tools that only some tests need."""

import os

import pytest


def require(is_present, how_to_get_it):
    """Skips the test, but in CI fails it."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(how_to_get_it)
