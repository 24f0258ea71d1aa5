"""`nnkiln python` puts this folder on PYTHONPATH, so every Python that the program starts runs this first."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

if importlib.util.find_spec("nnkiln"):  # the program may start the Python of another environment
    importlib.import_module("nnkiln.switching.finder").install()

# The module of this name that would have run in our place.
_folder = os.path.dirname(__file__)  # noqa: PTH120 (pathlib is slow to import)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
if (_spec := PathFinder.find_spec(__name__)) and _spec.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
