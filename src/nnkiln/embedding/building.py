"""Compiles a shared library that runs nnkiln in the Python environment that is running."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from nnkiln.graph import BackendError, InputError

# For a host that is another Python environment, or a package that was on the path without being installed.
_FIND_NNKILN = """
import importlib.util, site
if not all(map(importlib.util.find_spec, {packages!a})):
    for folder in {folders!a}:
        site.addsitedir(folder)
"""


def startup_source(library: str, command: str, packages: Sequence[str] = (), folders: Sequence[Path] = ()) -> str:
    """C that defines `is_ready`, and wants an `attach_functions`. `packages` are found in `folders`."""
    places = dict.fromkeys([*map(str, (Path(__file__).parents[2], *folders)), sysconfig.get_path("platlib")])
    finding = _FIND_NNKILN.format(packages=("nnkiln", *packages), folders=list(places))
    texts = {"PYTHON_EXECUTABLE": sys.executable, "FIND_NNKILN": finding, "LIBRARY": library, "COMMAND": command}
    definitions = "".join(f"#define {name} {_c_string(text)}\n" for name, text in texts.items())
    return definitions + resources.files(__package__).joinpath("startup.c").read_text("utf-8")


@contextmanager
def workshop(folder: Path) -> Iterator[Path]:
    """A temporary folder, from which the results can be renamed into `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".nnkiln-") as name:
            yield Path(name)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def compile_library(source: Path, library: str, exports: str) -> Path:
    """Beside its source. `exports` is a version script for the linker."""
    work, setting = source.parent, sysconfig.get_config_var
    include, libraries = Path(sysconfig.get_path("include")), Path(setting("LIBDIR") or sys.base_prefix)
    libpython = libraries / f"libpython{setting('LDVERSION')}.so"
    for needed in (include / "Python.h", libpython):
        if not needed.exists():
            raise BackendError(
                f"building the C library needs {needed}. Install Python's development files (python3-dev on Debian), "
                "or use a Python that was configured with --enable-shared."
            )
    (work / "exports").write_text(exports)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # Python cannot be unloaded, so neither can the library. Without the limited API, start-up can use PyConfig.
    link = [f"-soname={library}", "--version-script=exports", "-z", "nodelete", "-rpath", str(libraries)]
    link += ["-Bsymbolic-functions"]  # the process may hold the real library too
    flags = ["-shared", "-fPIC", "-O1", "-pthread", "-D_CFFI_NO_LIMITED_API", f"-I{include}"]
    command = [*compiler, *flags, source.name, str(libpython), "-ldl", "-o", library]
    command += [word for option in link for word in ("-Xlinker", option)]
    try:
        result = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(
            f"cannot run the C compiler {compiler[0]!r}: {error.strerror}. Install one, or set CC."
        ) from None
    if result.returncode:
        raise BackendError(f"the C compiler {compiler[0]!r} failed:\n{result.stderr.strip()}")
    return work / library


def _c_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'
