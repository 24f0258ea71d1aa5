"""Builds libneuralnetworks.so for the Python environment that is running.

Each exported function is a C wrapper that makes sure Python is up, and then calls its namesake in `bindings` through
cffi. The library holds nothing of nnkiln itself, so it follows an upgrade of the package.
"""

import contextlib
import io
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from importlib import resources
from pathlib import Path

from nnkiln.graph import BackendError, InputError
from nnkiln.nnapi import codes
from nnkiln.nnapi.c.header import PREFIX, Function, functions, header, types

LIBRARY, HEADER = "libneuralnetworks.so", "NeuralNetworks.h"
_MODULE = "_nnkiln_nnapi"
_CONSTANTS = {
    f"{PREFIX}_getRuntimeFeatureLevel": int(codes.FEATURE_LEVEL),
    f"{PREFIX}_getDefaultLoopTimeout": codes.DEFAULT_LOOP_TIMEOUT_NS,
    f"{PREFIX}_getMaximumLoopTimeout": codes.MAXIMUM_LOOP_TIMEOUT_NS,
}
# For a host that is another Python environment, or a package that was on the path without being installed.
_FIND_NNKILN = """
import importlib.util, site
if not all(map(importlib.util.find_spec, ("nnkiln", "_cffi_backend"))):
    for folder in {folders!a}:
        site.addsitedir(folder)
"""


def build_library(folder: Path) -> tuple[Path, Path]:
    """Write the library and its header into `folder`, and return their paths."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".nnkiln-") as name:
            work = Path(name)
            (work / HEADER).write_text(header(), "utf-8")
            _generate(work / "library.c")
            _compile(work)
            return (work / LIBRARY).replace(folder / LIBRARY), (work / HEADER).replace(folder / HEADER)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def _c_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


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
    packages = Path(__file__).parents[3], Path(cffi.__file__).parents[1]
    folders = list(dict.fromkeys([*map(str, packages), sysconfig.get_path("platlib")]))
    parts = [
        f'#include "{HEADER}"',
        f"#define PYTHON_EXECUTABLE {_c_string(sys.executable)}",
        f"#define FIND_NNKILN {_c_string(_FIND_NNKILN.format(folders=folders))}",
        f"#define INIT_MODULE PyInit_{_MODULE}",
        resources.files(__package__).joinpath("startup.c").read_text("utf-8"),
        *(f"static {prototype}" for prototype in inner),
        *map(_wrapper, functions()),
    ]
    builder = cffi.FFI()
    builder.cdef(types() + "".join(f'extern "Python" {prototype}' for prototype in inner))
    builder.set_source(_MODULE, "\n".join(parts))
    with contextlib.redirect_stdout(io.StringIO()):
        builder.emit_c_code(str(source))


def _compile(work: Path) -> None:
    setting = sysconfig.get_config_var
    include, libraries = Path(sysconfig.get_path("include")), Path(setting("LIBDIR"))
    libpython = libraries / f"libpython{setting('LDVERSION')}.so"
    for needed in (include / "Python.h", libpython):
        if not needed.exists():
            raise BackendError(
                f"building the C library needs {needed}. Install Python's development files (python3-dev on Debian), "
                "or use a Python that was configured with --enable-shared."
            )
    (work / "exports").write_text(f"{{ global: {PREFIX}*; local: *; }};\n")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # Python cannot be unloaded, so neither can the library. Without the limited API, start-up can use PyConfig.
    link = [f"-soname={LIBRARY}", "--version-script=exports", "-z", "nodelete", "-rpath", str(libraries)]
    flags = ["-shared", "-fPIC", "-O1", "-pthread", "-D_CFFI_NO_LIMITED_API", f"-I{include}"]
    command = [*compiler, *flags, "library.c", str(libpython), "-ldl", "-o", LIBRARY]
    command += [word for option in link for word in ("-Xlinker", option)]
    try:
        result = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(
            f"cannot run the C compiler {compiler[0]!r}: {error.strerror}. Install one, or set CC."
        ) from None
    if result.returncode:
        raise BackendError(f"the C compiler {compiler[0]!r} failed:\n{result.stderr.strip()}")
