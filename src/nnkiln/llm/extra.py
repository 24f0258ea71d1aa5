"""The packages of the extra `llm`, which load only when a bundle needs them."""

import importlib
from importlib.util import find_spec
from typing import Any

from nnkiln.graph import BackendError


def require(package: str) -> None:
    if find_spec(package) is None:
        raise BackendError(f"this language model needs the package {package}; `pip install 'nnkiln[llm]'` brings it")


def imported(package: str) -> Any:
    require(package)
    return importlib.import_module(package)
