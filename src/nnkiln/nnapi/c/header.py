"""NeuralNetworks.h: a template that declares the functions, and the enumerations as Python has them."""

import re
from dataclasses import dataclass
from enum import IntEnum
from importlib import resources

from nnkiln.nnapi import codes

PREFIX = "ANeuralNetworks"
_LIMITS = ("MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES", "BYTE_SIZE_OF_CACHE_TOKEN")
_PROTOTYPE = re.compile(rf"^(\w+) ({PREFIX}\w+)\(([^)]*)\);", re.MULTILINE)


@dataclass(frozen=True)
class Function:
    returns: str
    name: str
    parameters: str

    @property
    def inner_name(self) -> str:
        """The name of its half in Python, such as nnapi_Model_finish."""
        return f"nnapi_{self.name.removeprefix(PREFIX).lstrip('_')}"

    @property
    def parameter_names(self) -> list[str]:
        return re.findall(r" (\w+)(?:,|$)", self.parameters)


def header() -> str:
    blocks = [f"enum {{ ANEURALNETWORKS_{name} = {getattr(codes, name)} }};" for name in _LIMITS]
    for enumeration in vars(codes).values():
        if isinstance(enumeration, type) and issubclass(enumeration, IntEnum) and enumeration.__members__:
            members = "".join(
                f"    ANEURALNETWORKS_{name} = {int(code)},\n" for name, code in enumeration.__members__.items()
            )
            blocks.append(f"/* {enumeration.__doc__} */\ntypedef enum {{\n{members}}} {enumeration.__name__};")
    template = resources.files(__package__).joinpath("NeuralNetworks.h.in").read_text("utf-8")
    return template.replace("@ENUMERATIONS@", "\n\n".join(blocks))


def declarations() -> str:
    """The header as cffi reads it: without the preprocessor's lines."""
    return re.sub(r"#ifdef __cplusplus.*?#endif|^#[^\n]*", "", header(), flags=re.MULTILINE | re.DOTALL)


def types() -> str:
    return _PROTOTYPE.sub("", declarations())


def functions() -> list[Function]:
    found = _PROTOTYPE.findall(header())
    return [Function(returns, name, " ".join(parameters.split())) for returns, name, parameters in found]
