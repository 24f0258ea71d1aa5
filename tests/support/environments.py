"""A virtual environment that has this one's packages, less every LiteRT. It is made of links, in a moment."""

import sysconfig
import venv
from pathlib import Path

import nnkiln

_LEFT_OUT = ("ai_edge_litert", "tflite_runtime", "tensorflow", "nnkiln", "__editable__", "__pycache__")


def bare_environment(folder):
    """Gives its Python."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(_LEFT_OUT) and path.suffix != ".pth":
            (packages / path.name).symlink_to(path)
    (packages / "nnkiln").symlink_to(Path(nnkiln.__file__).parent)
    return str(folder / "bin/python")
