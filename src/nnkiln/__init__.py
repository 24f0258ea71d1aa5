"""nnkiln compiles TFLite and Circle models to code made for that model and that machine.

net = nnkiln.compile("model.tflite")
outputs = net.run(x)
"""

from nnkiln._version import VERSION as __version__

TYPE_CHECKING = False  # the command can catch Ctrl-C only once this module has loaded, so it leaves `typing` out
if TYPE_CHECKING:
    from typing import Any

    from nnkiln.formats import load
    from nnkiln.formats.converting import ConversionWarning, save
    from nnkiln.graph import BackendError, Error, ExecutionError, InputError, Model, ModelError, UnsupportedError
    from nnkiln.llm import LanguageModel
    from nnkiln.runtime import FallbackWarning, Network, compile, custom_operator
    from nnkiln.tools.quantize import QuantizationWarning, quantize

__all__ = [
    "BackendError",
    "ConversionWarning",
    "Error",
    "ExecutionError",
    "FallbackWarning",
    "InputError",
    "LanguageModel",
    "Model",
    "ModelError",
    "Network",
    "QuantizationWarning",
    "UnsupportedError",
    "__version__",
    "compile",
    "custom_operator",
    "load",
    "quantize",
    "save",
]


def __getattr__(name: str) -> "Any":
    """Each layer loads when one of its names is first used, so that importing nnkiln costs nothing."""
    import importlib

    if name in __all__:
        apart = {"ConversionWarning": "formats.converting", "save": "formats.converting", "LanguageModel": "llm"}
        apart |= dict.fromkeys(["QuantizationWarning", "quantize"], "tools.quantize")
        for layer in (apart[name],) if name in apart else ("graph", "formats", "runtime"):
            module = importlib.import_module(f"nnkiln.{layer}")
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'nnkiln' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
