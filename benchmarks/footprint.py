"""Measures what nnkiln costs besides its run time: start-up, memory, and how they grow. Needs Linux.

    python benchmarks/footprint.py [start] [peak] [sizes] [leaks] [growth] --corpus FOLDER --json footprint.json

It prints Markdown. Each figure but run time comes from a new process with a disk cache of its own.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cases import CORPUS_HELP
from make_models import DEFAULT_FOLDER
from probes import zeros_for
from report import table
from stacks import stack

import nnkiln
from nnkiln.tools.bench.litert_peer import litert_call
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.timing import interleave

Row = dict[str, Any]
_EMPTY = "empty"  # the name of a disk cache that is emptied before each use
_RESIZABLE = ("minilm_open_f32", "mobilenet_v2_224_f32")
_BASE = {"side": 48, "channels": 64, "blocks": 4, "batch": 1}
_LARGE = _BASE | {"side": round(48 * math.sqrt(10))}
_TENFOLD = {
    "pixels": (_BASE, _LARGE),
    "pixels again": (_LARGE, _BASE | {"side": 480}),
    "batch": (_BASE, _BASE | {"batch": 10}),
    "layers": (_BASE, _BASE | {"blocks": 40}),
}


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch

    def probe(self, name: str, *arguments: object, cache: str = "") -> dict[str, float]:
        """The probe's figures, and the seconds that its whole process took. `cache` names a disk cache to use.

        "earlier_compile" is "nnkiln_compile" in the installation that `--earlier` names.
        """
        python, name = (
            (self._arguments.earlier, "nnkiln_compile") if name == "earlier_compile" else (sys.executable, name)
        )
        if cache == _EMPTY:
            shutil.rmtree(self._scratch / cache, ignore_errors=True)
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
        environment["PYTHONPYCACHEPREFIX"] = str(self._scratch / "bytecode")  # all have it, as after an installation
        environment["NNKILN_CACHE_DIR"] = str(self._scratch / cache)
        environment["NNKILN_CACHE_MB"] = "" if cache else "0"
        command = [python, Path(__file__).with_name("probes.py"), name, *map(str, arguments)]
        start = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"the probe {name} failed:\n{done.stderr}")
        return json.loads(done.stdout.splitlines()[-1]) | {"process": seconds}

    def medians(self, probes: list[str], arguments: list[object], figure: str, cache: str = "") -> list[float]:
        """The probes take turns. A first round, which fills the caches, does not count."""
        rounds = [
            [self.probe(name, *arguments, cache=cache)[figure] for name in probes]
            for _ in range(1 + self._arguments.repeats)
        ]
        return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]

    def start(self) -> Iterator[Row]:
        folders = {"int8": self._arguments.corpus or self._arguments.made, "f32": self._arguments.made}
        for path in _existing(*(folder / f"mobilenet_v2_224_{kind}.tflite" for kind, folder in folders.items())):
            cold = self.medians(["nnkiln_compile", "openvino_compile"], [path, 1], "seconds", _EMPTY)
            yield _against(path, "cold compile, ms", "OpenVINO", *(1e3 * seconds for seconds in cold))
            warm = self.medians(["nnkiln_result", "litert_result"], [path], "process", "warm")
            yield _against(path, "process to first result, warm, ms", "LiteRT", *(1e3 * seconds for seconds in warm))
        if self._arguments.earlier and self._arguments.corpus:
            for path in _existing(self._arguments.corpus / "more/yolo11n_int8.tflite"):
                cold = self.medians(["nnkiln_compile", "earlier_compile"], [path, 1], "seconds", _EMPTY)
                yield _against(path, "cold compile, ms", "earlier nnkiln", *(1e3 * seconds for seconds in cold))

    def peak(self) -> Iterator[Row]:
        for path in _existing(*(self._arguments.made / f"resnet50_{kind}.tflite" for kind in ("f32", "int8"))):
            theirs = self.probe("litert_result", path)["peak"]
            for state in ("cold", "warm"):
                ours = self.probe("nnkiln_result", path, cache=path.stem)["peak"]
                yield _against(path, f"peak memory, {state} cache, MB", "LiteRT", ours, theirs)

    def sizes(self) -> Iterator[Row]:
        """Over 40 lengths, or 20 picture sizes and batches."""
        for path in _existing(*(self._arguments.made / f"{name}.tflite" for name in _RESIZABLE)):
            theirs, cache = self.probe("litert_sizes", path)["peak"], f"sizes of {path.stem}"
            for state in ("cold", "warm"):
                ours = self.probe("nnkiln_sizes", path, cache=cache)["peak"]
                yield _against(path, f"peak memory over all sizes, {state} cache, MB", "LiteRT", ours, theirs)
            kept = sum(file.stat().st_size for file in (self._scratch / cache).rglob("*") if file.is_file())
            yield _against(
                path, "cache files after all sizes, MB", "the model's file", kept / 1e6, path.stat().st_size / 1e6
            )

    def leaks(self) -> Iterator[Row]:
        for name, count, what in (
            ("calls", 100_000, "calls"),
            ("rounds", self._arguments.rounds, "compile-and-drop rounds"),
        ):
            yield {"over": f"{count:,} {what}", "MB gained": round(self.probe(name, count)["gain"], 2)}

    def growth(self) -> Iterator[Row]:
        paths = [self._scratch / f"{size}.tflite" for size in ("base", "large")]
        for kind in ("float", "int8"):
            for what, sizes in _TENFOLD.items():
                for path, size in zip(paths, sizes, strict=True):
                    nnkiln.save(stack(kind, **size), path)
                rounds = [[self.probe("growth", path) for path in paths] for _ in range(self._arguments.repeats)]
                ratios = _run_time_ratios(*paths) | {
                    f"{cost} ×": statistics.median(large[cost] / base[cost] for base, large in rounds)
                    for cost in ("compile", "memory")
                }
                yield {"model": f"{kind}, ten times the {what}"} | {key: round(r, 1) for key, r in ratios.items()}


def _run_time_ratios(base: Path, large: Path) -> dict[str, float]:
    """In this process, where they can take turns. LiteRT's shows what outgrowing the caches costs any runtime."""
    calls: dict[str, Callable[[], object]] = {}
    for size, path in (("base", base), ("large", large)):
        network = nnkiln.compile(model := nnkiln.load(path), threads=1)
        calls[f"run {size}"] = partial(network.run, *zeros_for(network))
        calls[f"LiteRT's run {size}"] = litert_call(model, zeros_for(network), 1)
    timings = interleave(calls, seconds=1.0, rounds=9)
    return {
        f"{who} ×": timings[f"{who} base"].speedup_over(timings[f"{who} large"]).median
        for who in ("run", "LiteRT's run")
    }


def _existing(*paths: Path) -> Iterator[Path]:
    for path in paths:
        if path.exists():
            yield path
        else:
            print(f"note: there is no {path}; see --corpus, --made and make_models.py", file=sys.stderr)


def _against(path: Path, what: str, peer: str, ours: float, theirs: float) -> Row:
    figures = {"nnkiln": round(ours), "the peer": round(theirs), "ratio": round(ours / theirs, 2)}
    return {"model": path.stem, "what": what, "peer": peer} | figures


SECTIONS = {
    "start": Bench.start,
    "peak": Bench.peak,
    "sizes": Bench.sizes,
    "leaks": Bench.leaks,
    "growth": Bench.growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--corpus", type=Path, help=CORPUS_HELP)
    parser.add_argument("--made", type=Path, default=DEFAULT_FOLDER, help="the folder that make_models.py filled")
    parser.add_argument("--earlier", type=Path, help="the Python of an earlier installation, to compile YOLO against")
    parser.add_argument("--repeats", type=int, default=5, help="of each start-up and compile")
    parser.add_argument("--rounds", type=int, default=1000, help="of compiling and dropping")
    parser.add_argument("--json", type=Path, help="write all figures here")
    arguments = parser.parse_args()
    if not SECTIONS.keys() >= set(arguments.sections) or min(arguments.repeats, arguments.rounds) < 1:
        parser.error(f"the sections are {', '.join(SECTIONS)}, and --repeats and --rounds must be positive")
    results: dict[str, Any] = {"cpu": cpu_name()}
    with tempfile.TemporaryDirectory() as scratch:
        for section in arguments.sections or SECTIONS:
            rows = results[section] = list(SECTIONS[section](Bench(arguments, Path(scratch))))
            if rows:
                texts = sum(isinstance(value, str) for value in rows[0].values())
                print(table(list(rows[0]), (list(row.values()) for row in rows), texts), end="\n\n", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
