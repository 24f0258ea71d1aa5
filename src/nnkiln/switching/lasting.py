"""`nnkiln switch`: one `.pth` file, whose line every Python of this environment runs as it starts."""

import sys
import sysconfig
import tempfile
from pathlib import Path

from nnkiln.graph import InputError

# It outlives an uninstallation of nnkiln, and then does nothing.
_LINE = (
    "import importlib.util; "
    'importlib.util.find_spec("nnkiln") and importlib.import_module("nnkiln.switching.finder").install()\n'
)


def switch_file() -> Path:
    return Path(sysconfig.get_path("purelib"), "nnkiln-switch.pth")


def switch_over(allows_system: bool) -> None:
    if sys.prefix == sys.base_prefix and not Path(sys.prefix, "conda-meta").is_dir() and not allows_system:
        raise InputError(f"{sys.prefix} is no virtual environment. To switch all its programs over, pass --system.")
    target = switch_file()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".nnkiln-") as folder:
        written = Path(folder, target.name)
        written.write_text(_LINE, "ascii")
        written.replace(target)


def switch_back() -> None:
    switch_file().unlink(missing_ok=True)
