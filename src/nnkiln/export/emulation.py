"""Builds an export's example and a harness around it, and runs them on a board."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from nnkiln.export.boards import Board
from nnkiln.export.header import offset_of
from nnkiln.export.lowering import End
from nnkiln.export.package import Package
from nnkiln.graph import Array, BackendError, ExecutionError

FILLS = (0x00, 0xFF)  # of the arena and the stack before `init`

_FAULTS = {
    1: "wrote outside its arena",
    2: "took more stack than it states",
    4: "changed an input that it should keep",
    8: "did not ask for each row once and in order",
}
_HARNESS = resources.files(__package__) / "harness"
_PATIENCE_SECONDS = 600
_MOST_QUOTED = 2000  # characters of a tool's complaint


@dataclass(frozen=True)
class Run:
    status: int
    instructions: int | None
    outputs: list[Array]


def emulate(package: Package, board: Board, inputs: Sequence[Sequence[Array]]) -> list[list[Run]]:
    """For each of the `FILLS`, the runs on each set of inputs in a row."""
    board.check_installed()
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as name:
        folder = Path(name)
        # Apart from the harness, whose files a prefix might be named like.
        names = [f"export/{path.name}" for path in package.write(folder / "export")[0]]
        (folder / "inputs").write_bytes(b"".join(array.tobytes() for arrays in inputs for array in arrays))
        (folder / board.support).write_text((_HARNESS / board.support).read_text())
        if board.compiler:
            _build(package, board, folder, names, len(inputs))
            _call([*board.emulator, "./program"], folder, ExecutionError)
        else:
            words = board.support, f"./{names[1]}", str(len(inputs)), str(int(package.keeps_inputs))
            _call([*board.emulator, *words], folder, ExecutionError)
        data = (folder / "outputs").read_bytes()
    runs = _parse(data, package.outputs)
    return [runs[: len(inputs)], runs[len(inputs) :]]


def _build(package: Package, board: Board, folder: Path, names: Sequence[str], runs: int) -> None:
    code, _, example = names
    texts = {name: (_HARNESS / name).read_text() for name in ("check.c", "board.h")}
    for file, text in (texts | board.files | {"settings.h": _settings(package, runs)}).items():
        (folder / file).write_text(text)
    asked = f"#define {package.prefix.upper()}_EXAMPLE_MAIN\n#define main example_main\n"
    (folder / "example.c").write_text(f'{asked}#include "{example}"\n')
    # Otherwise it stays off, which shows that the code does without.
    uses_coprocessor = package.firmware.needs_coprocessor(package.target)
    uses_coprocessor |= bool({"-mfloat-abi=hard", "-mfloat-abi=softfp", "-mabi=ilp32f"} & set(board.compiler))
    sources = ("check.c", board.support, "example.c", code, *board.libraries)
    _call([*board.compiler, "-O1", f"-DUSES_COPROCESSOR={uses_coprocessor:d}", *sources, "-o", "program"], folder)


def _settings(package: Package, runs: int) -> str:
    def places(ends: Sequence[End]) -> str:
        return "".join(f"{{{offset_of(end, package.firmware) or 0}, {end.nbytes}}}, " for end in ends)

    macro = package.prefix.upper()
    settings = {
        "ARENA_BYTES": f"{macro}_ARENA_BYTES",
        "STACK_BYTES": 16 if package.firmware.stack_bytes is None else f"{macro}_STACK_BYTES",
        "INIT": f"{package.prefix}_init",
        "RUN": f"{package.prefix}_run{'_streamed' * package.streams_input}",
        "ROWS": f"{macro}_INPUT0_ROWS" if package.streams_input else 0,
        "FIRST_INPUT_BYTES": f"{macro}_INPUT0_BYTES",
        "INPUTS": places(package.inputs),
        "OUTPUTS": places(package.outputs),
        "INPUT_COUNT": len(package.inputs),
        "OUTPUT_COUNT": len(package.outputs),
        "KEEPS_INPUTS": int(package.keeps_inputs),
        "RUNS": runs,
    }
    return f'#include "export/{package.prefix}.h"\n' + "".join(f"#define {k} {v}\n" for k, v in settings.items())


def _call(command: Sequence[str], folder: Path, error: type[Exception] = BackendError) -> None:
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise error(f"{command[0]} did not finish in {_PATIENCE_SECONDS} seconds") from None
    except OSError as cause:
        raise BackendError(f"{command[0]} could not be started: {cause.strerror}") from None
    if done.returncode:
        words = (done.stdout + done.stderr).decode(errors="replace").strip()[:_MOST_QUOTED]
        if excess := re.search(r"region .(code|data). overflowed by (\d+) bytes", words):
            raise error(
                f"the {excess[1]} of the export and its test takes {int(excess[2]):,} bytes more than the emulated "
                "board has. Export a smaller model, or do without --verify."
            )
        raise error(f"{command[0]} ended with status {done.returncode}{':' if words else ''}\n{words}".strip())


def _parse(data: bytes, ends: Sequence[End]) -> list[Run]:
    runs, position = [], 0
    while position < len(data):
        status, faults, instructions = np.frombuffer(data, "<u4", 3, position).tolist()
        if faults:
            raise ExecutionError(f"the code {' and '.join(text for bit, text in _FAULTS.items() if faults & bit)}")
        position, outputs = position + 12, []
        for end in ends:
            outputs.append(np.frombuffer(data, end.view.dtype.numpy, end.view.size, position).reshape(end.tensor.shape))
            position += outputs[-1].nbytes
        runs.append(Run(status, instructions or None, outputs))
    return runs
