"""Tools that only some tests need."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest


def require(is_present, how_to_get_it):
    """Skips the test, but in CI fails it."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(how_to_get_it)


def require_programs(*names):
    missing = [name for name in names if not shutil.which(name)]
    require(not missing, f"this needs {' and '.join(missing)} on the PATH")


def require_c_library_tools():
    """What `nnkiln nnapi-lib` builds with."""
    require_programs("cc")
    setting = sysconfig.get_config_var
    files = (
        Path(sysconfig.get_path("include"), "Python.h"),
        Path(setting("LIBDIR"), f"libpython{setting('LDVERSION')}.so"),
    )
    require(
        all(map(Path.exists, files)), "this needs Python's headers and shared library; `apt-get install python3-dev`"
    )
