"""Finds the system's C compiler, which must be GCC or Clang, and builds a shared library with it."""

import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from nnkiln.backends.features import features_seen_by_numpy
from nnkiln.graph import BackendError
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.frozen import frozen

# Each float operation rounds by itself, and the same bytes of the arena hold one type after another.
_OPTIONS = "-w -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing"
_APPLES_TOOLS = ("/Library/Developer/CommandLineTools", "/Applications/Xcode.app")
_GLANCE_SECONDS = 0.05


@frozen
class Toolchain:
    command: tuple[str, ...]  # with the options for the CPU
    lanes: int  # of 32 bits in a vector
    stamp: tuple[object, ...]  # changes with the compiler

    def build(self, source: str) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="nnkiln") as folder:
                Path(folder, "model.c").write_text(source, "utf-8")
                _run([*self.command, *_OPTIONS.split(), "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm"], folder)
                return Path(folder, "model.so").read_bytes()
        except OSError as error:
            raise BackendError(f"the C compiler {self.command[0]} could not work: {error}") from None


def toolchains() -> list[Toolchain]:
    """From the CPU's best vector instructions down to those that the compiler takes for granted."""
    program, *options = _compiler()
    status, has, machine = Path(program).stat(), features_seen_by_numpy(), platform.machine()
    stamp = status.st_size, status.st_mtime_ns, machine, sys.maxsize
    choices: list[tuple[tuple[str, ...], int]] = [((), 4)]
    if has.get("AVX2") and has.get("FMA3"):
        choices.insert(0, (("-mavx2", "-mfma"), 8))
    if has.get("AVX512_SKX"):
        choices.insert(0, (("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma"), 16))
    if sys.maxsize < 1 << 32 and has.get("SSE2"):
        options += "-msse2", "-mfpmath=sse"  # the x87 keeps more bits than a float has
    if sys.maxsize < 1 << 32 and has.get("NEON"):
        choices.insert(0, (("-march=armv7-a", "-mfpu=neon"), 4))
    return [Toolchain((program, *options, *more), lanes, stamp) for more, lanes in choices]


def _compiler() -> list[str]:
    if sys.platform == "win32":
        raise BackendError("there is no C back end on Windows")
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise BackendError(f"CC is no command: {error}") from None
    found = next(filter(None, map(shutil.which, chosen[:1] or ("cc", "gcc", "clang"))), None)
    if sys.platform == "darwin" and found == "/usr/bin/cc" and not any(map(os.path.exists, _APPLES_TOOLS)):
        found = None  # it would only open a window that offers them
    if not found:
        raise BackendError(f"there is no C compiler{f' {chosen[0]!r}, which CC names' if chosen else ' on the PATH'}")
    return [str(Path(found).absolute()), *chosen[1:]]


def _run(command: list[str], folder: str) -> None:
    """In a process group of its own, so that all its stages can be ended. Their files go with `folder`."""
    with Path(folder, "log").open("w+", errors="replace") as log:
        variables, nothing = os.environ | {"TMPDIR": folder}, subprocess.DEVNULL
        process = subprocess.Popen(
            command, stdin=nothing, stdout=log, stderr=log, cwd=folder, env=variables, start_new_session=True
        )
        try:
            while process.returncode is None:
                check_time()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GLANCE_SECONDS)
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            log.seek(0)
            said = next((line for line in log if "error" in line), "").strip() or f"status {process.returncode}"
            raise BackendError(f"the C compiler {command[0]} failed: {said:.300}")
