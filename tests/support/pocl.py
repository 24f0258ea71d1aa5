"""Makes the PoCL of `pyopencl[pocl]` build a small program in a tenth of a second, so that every test can use it.

Left alone it takes several times as long: to read a megabyte of declarations, to optimise, and to search libraries that
no kernel needs. The statements of a kernel, and the built-in functions that they call, stay as they are.
"""

import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

SETTINGS = {"POCL_WORK_GROUP_SPECIALIZATION": "0", "POCL_WORK_GROUP_METHOD": "loops"}  # or it builds each kernel twice

_KERNEL = re.compile(r"(__kernel [^\n]*\nvoid (\w+)\(([^)]*)\)) \{(.*?)\n\}", re.DOTALL)
_DIRECTIVE_OR_DECLARATION = re.compile(r"^(?:#(?!include)(?:.*\\\n)*.*|.*__ovld.* (\w+)\(.*\);)", re.MULTILINE)
_PLACES = ("get_global_id", "get_local_id", "get_group_id")


def with_short_header(source, options):
    """The header is switched off by its guard, and its lines for the functions that `source` calls take its place."""
    called = {"", *re.findall(r"(\w+)\(", source)}
    lines = [line for name, line in _header() if name in called]
    return "\n".join(["#undef _OPENCL_H_", *lines, source]), f"{options} -D_OPENCL_H_"


def unoptimized(source, options):
    """PoCL optimises a kernel whatever it is told, but not a function that it calls. A barrier cannot move there."""

    def with_body_apart(match):
        head, name, parameters, body = match.groups()
        if "barrier(" in body:
            return match[0]
        body = re.sub(rf"({'|'.join(_PLACES)})\(0\)", r"\1_0", body)
        arguments = [*re.findall(r"(\w+)(?:,|$)", parameters), *(f"{place}(0)" for place in _PLACES)]
        parameters += "".join(f", size_t {place}_0" for place in _PLACES)
        function = f"__attribute__((noinline, optnone)) static void {name}_body({parameters}) {{{body}\n}}"
        return f"{function}\n{head} {{ {name}_body({', '.join(arguments)}); }}"

    return _KERNEL.sub(with_body_apart, source), f"{options} -cl-opt-disable"


def short_links():
    """Within this, PoCL's `ld` leaves out the libraries. A kernel finds libc in the process that loads it."""
    return mock.patch.dict(os.environ, COMPILER_PATH=str(Path(__file__).with_name("linker")))


@cache
def _header():
    """Its preprocessor lines, which have no name, and its declarations."""
    package = Path(find_spec("pocl_binary_distribution").origin).parent
    text = re.sub(r"(?s)/\*.*?\*/", "", (package / ".libs/share/pocl/include/opencl-c.h").read_text())
    return [(match[1] or "", match[0]) for match in _DIRECTIVE_OR_DECLARATION.finditer(text)]
