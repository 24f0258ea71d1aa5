"""Times other people's packages, and a C program, on LiteRT and on nnkiln, taking turns.

    make applications
    python benchmarks/switching.py [MODEL...]

The packages do the whole jobs of applications/jobs.py, warm, with the threads that they ask for. The C program is
examples/tflite_loop.c, on each MODEL. It is timed on the real library of pyopen-wakeword's wheel both with and without
XNNPACK, and the faster counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from report import table

from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.timing import Timing

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import applications
from support.applications import LITERT, NNKILN, ROOT, THROUGH_C, THROUGH_PYTHON

_CALLS = 200  # in each of the C program's ten rounds


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Timing]:
    """Each tells its own seconds, from another process. The first round is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            seconds[name].append(contenders[name]())
    return {name: Timing(tuple(each[1:]), 1) for name, each in seconds.items()}


def row(name: str, theirs: Timing, ours: Timing, unit: float) -> list[str]:
    speedup = ours.speedup_over(theirs)
    times = (f"{float(f'{timing.seconds.median / unit:.3g}'):,g}" for timing in (theirs, ours))
    return [name, *times, f"{speedup.median:.2f}× ({speedup.low:.2f} to {speedup.high:.2f})"]


def time_jobs(running: applications.Applications, names: list[str], rounds: int) -> str:
    def seconds(name: str, side: str) -> float:
        return running.run(name, side)["seconds"]

    rows = []
    for name in names:
        timings = in_turns({side: partial(seconds, name, side) for side in (LITERT, NNKILN)}, rounds)
        rows.append(row(name, timings[LITERT], timings[NNKILN], 1e-3))
    return table(["package", "LiteRT, ms", "nnkiln, ms", "speed-up"], rows)


def time_calls(ours: Path, models: list[Path], rounds: int) -> str:
    real, program = applications.PACKAGES / "pyopen_wakeword/lib", ours / "loop"
    source = ROOT / "examples/tflite_loop.c"
    subprocess.run(["cc", "-O2", source, f"-I{ours}", f"-L{real}", "-ltensorflowlite_c", "-o", program], check=True)

    def seconds(folder: Path, model: Path, *more: str) -> float:
        environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
        done = subprocess.run([program, model, str(_CALLS), *more], env=environment, capture_output=True, check=True)
        return float(done.stdout.split()[1]) * 1e-6

    rows = []
    for model in models:
        contenders = {"plain": (real, model), "XNNPACK": (real, model, "xnnpack"), NNKILN: (ours, model)}
        timings = in_turns({name: partial(seconds, *words) for name, words in contenders.items()}, rounds)
        theirs = min(timings["plain"], timings["XNNPACK"], key=lambda timing: timing.seconds.median)
        rows.append(row(model.stem, theirs, timings[NNKILN], 1e-6))
    return table(["model", "real library, µs", "nnkiln, µs", "speed-up"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, default=[ROOT / "examples/digits_int8.tflite"])
    parser.add_argument("--packages", nargs="*", default=[*THROUGH_PYTHON, *THROUGH_C])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if not applications.is_installed():
        sys.exit(applications.NEEDS)
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder, applications.Applications(Path(folder)) as running:
        print(time_jobs(running, arguments.packages, arguments.rounds), end="\n\n", flush=True)
        print(time_calls(running.library.parent, arguments.models, max(arguments.rounds // 3, 1)))


if __name__ == "__main__":
    main()
