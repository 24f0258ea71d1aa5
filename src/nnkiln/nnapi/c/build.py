"""Builds libneuralnetworks.so for the Python environment that is running.

Each exported function is a C wrapper that makes sure Python is up, and then calls its namesake in `bindings` through
cffi. The library holds nothing of nnkiln itself, so it follows an upgrade of the package.
"""

import contextlib
import io
from pathlib import Path

from nnkiln.embedding.building import compile_library, startup_source, workshop
from nnkiln.graph import BackendError
from nnkiln.nnapi import codes
from nnkiln.nnapi.c.header import PREFIX, Function, functions, header, types

LIBRARY, HEADER = "libneuralnetworks.so", "NeuralNetworks.h"
_MODULE = "_nnkiln_nnapi"
_CONSTANTS = {
    f"{PREFIX}_getRuntimeFeatureLevel": int(codes.FEATURE_LEVEL),
    f"{PREFIX}_getDefaultLoopTimeout": codes.DEFAULT_LOOP_TIMEOUT_NS,
    f"{PREFIX}_getMaximumLoopTimeout": codes.MAXIMUM_LOOP_TIMEOUT_NS,
}
_ATTACH = f"""
PyMODINIT_FUNC PyInit_{_MODULE}(void);

static bool attach_functions(void) {{ /* these objects stay for as long as the process */
    PyObject* module = PyInit_{_MODULE}();
    PyObject* ffi = module ? PyObject_GetAttrString(module, "ffi") : NULL;
    PyObject* bindings = ffi ? PyImport_ImportModule("nnkiln.nnapi.c.bindings") : NULL;
    return bindings && PyObject_CallMethod(bindings, "attach", "(O)", ffi);
}}
"""


def build_library(folder: Path) -> tuple[Path, Path]:
    """Write the library and its header into `folder`, and return their paths."""
    with workshop(folder) as work:
        (work / HEADER).write_text(header(), "utf-8")
        _generate(work / "library.c")
        built = compile_library(work / "library.c", LIBRARY, f"{{ global: {PREFIX}*; local: *; }};\n")
        return built.replace(folder / LIBRARY), (work / HEADER).replace(folder / HEADER)


def _wrapper(function: Function) -> str:
    call = f"{function.inner_name}({', '.join(function.parameter_names)})"
    if function.name in _CONSTANTS:
        body = f"return {_CONSTANTS[function.name]};"
    elif function.returns == "void":
        body = f"if (is_ready()) {call};"
    else:
        body = f"return is_ready() ? {call} : ANEURALNETWORKS_OP_FAILED;"
    return f"{function.returns} {function.name}({function.parameters}) {{ {body} }}\n"


def _generate(source: Path) -> None:
    try:
        import cffi
    except ImportError:
        raise BackendError("building the C library needs cffi: pip install 'nnkiln[nnapi]'") from None
    inner = [
        f"{function.returns} {function.inner_name}({function.parameters});\n"
        for function in functions()
        if function.name not in _CONSTANTS
    ]
    parts = [
        f'#include "{HEADER}"',
        startup_source(LIBRARY, "nnapi-lib", ["_cffi_backend"], [Path(cffi.__file__).parents[1]]),
        _ATTACH,
        *(f"static {prototype}" for prototype in inner),
        *map(_wrapper, functions()),
    ]
    builder = cffi.FFI()
    builder.cdef(types() + "".join(f'extern "Python" {prototype}' for prototype in inner))
    builder.set_source(_MODULE, "\n".join(parts))
    with contextlib.redirect_stdout(io.StringIO()):
        builder.emit_c_code(str(source))
