"""Answers imports of LiteRT's modules with `nnkiln.litert`. The other modules of a real package stay its own.

It loads with every Python of a switched environment, so it imports nothing heavy until it is asked.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from types import ModuleType
    from typing import Any

VERSIONS = {"ai_edge_litert": "2.4.1", "tflite_runtime": "2.14.0"}  # whose interfaces are served
_OF_LITERT = "interpreter compiled_model tensor_buffer environment hardware_accelerator options cpu_kernel_mode"
_OPTIONS = "cpu_options gpu_options qualcomm_options intel_openvino_options"
_SERVED = {"tflite_runtime.interpreter", *(f"ai_edge_litert.{name}" for name in f"{_OF_LITERT} {_OPTIONS}".split())}
_OF_TENSORFLOW = "tensorflow.lite.python.interpreter"  # a real one takes `tf.lite.Interpreter` from there


def install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def uninstall() -> None:
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        loader: Any
        if name in _SERVED:
            loader = _Serving()
            return ModuleSpec(name, loader, origin=__file__)
        if name in VERSIONS:
            loader = _Serving()
            return _real_spec(name, path) or ModuleSpec(name, loader, origin=__file__, is_package=True)
        if name == _OF_TENSORFLOW and (spec := _real_spec(name, path)):
            loader = _Serving(spec.loader)
            spec.loader = loader
            return spec
        if path == [] and name.startswith("tensorflow.") and name in sys.modules:  # came with the stand-in just now
            return sys.modules[name].__spec__
        if name == "tensorflow" and not _real_spec(name, path):
            from nnkiln.switching.tensorflow import stand_in_spec

            return stand_in_spec()
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """For `importlib.metadata`, and only by name, so that pip lists nothing that is not there."""
        package = (getattr(context, "name", None) or "").lower().replace("-", "_").replace(".", "_")
        if package not in VERSIONS or _real_spec(package, None):
            return
        from importlib.metadata import Distribution

        class Served(Distribution):
            def read_text(self, filename: str) -> str | None:
                fields = f"Name: {package.replace('_', '-')}\nVersion: {VERSIONS[package]}\nSummary: Served by nnkiln\n"
                return f"Metadata-Version: 2.1\n{fields}" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(path)

        yield Served()


class _Serving:
    """A loader. With a `real` one, it runs that and then replaces the names that nnkiln has."""

    def __init__(self, real: Any = None) -> None:
        self._real = real

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        if module.__name__ in VERSIONS:
            names["__version__"] = VERSIONS[module.__name__]
            return
        if self._real:
            self._real.exec_module(module)
        litert = import_module("nnkiln.litert")
        names.update({name: getattr(litert, name) for name in litert.__all__ if not self._real or name in names})


def _real_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """A bare folder of that name, such as an uninstallation leaves behind, is no package."""
    others = (finder for finder in sys.meta_path if finder is not _FINDER and hasattr(finder, "find_spec"))
    spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
    return spec if spec and spec.origin else None


_FINDER = _Finder()
