"""Times SmolLM2-135M side by side with LiteRT-LM and llama.cpp. Needs Linux, and `make_language_models.py` before it.

    python benchmarks/language.py [speed] [start] [cache] --made FOLDER --json language.json

It prints Markdown. Each runtime has its own process, and they take turns. A ratio is worked out within each round, and
the figures are medians. llama.cpp gets Q8_0 and Q4_0, and is called through llama-cpp-python.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from bandwidth import read_bandwidth
from make_language_models import PEERS, STEM, python_of
from make_models import DEFAULT_FOLDER
from report import table

import nnkiln
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.graph.model import signature_named
from nnkiln.tools.bench.machine import cpu_name

Row = dict[str, Any]
Rounds = dict[str, list[dict[str, float]]]
OURS, LITERT_LM, LLAMA = RUNTIMES = "nnkiln", "LiteRT-LM", "llama.cpp"
PROBES = Path(__file__).with_name("language_probes.py")
PROMPT_TOKENS, ANSWER_TOKENS = 128, 64
_PAUSE_SECONDS = 0.2  # for a runtime's workers to stop spinning


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        self._runtimes = [OURS, *arguments.peers]

    def _file(self, runtime: str, kind: str) -> Path:
        path = self._arguments.made / f"{STEM}_{kind}.{'gguf' if runtime == LLAMA else 'litertlm'}"
        return path if path.exists() else sys.exit(f"{path} is missing; make_language_models.py makes it")

    def _launch(self, probe: str, runtime: str, kind: str, threads: int, *more: object, cache: str = "warm") -> Any:
        (folder := self._scratch / cache / runtime).mkdir(parents=True, exist_ok=True)
        unset = "PYTHONDONTWRITEBYTECODE", "NNKILN_CACHE_MB"
        environment = {key: value for key, value in os.environ.items() if key not in unset}
        environment |= {"PYTHONPYCACHEPREFIX": str(self._scratch / "bytecode"), "NNKILN_CACHE_DIR": str(folder)}
        python = sys.executable if runtime == OURS else python_of(PEERS, self._arguments.made)
        command = map(str, (python, PROBES, probe, runtime, self._file(runtime, kind), threads, folder, *more))
        with (self._scratch / "errors").open("a") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            return subprocess.Popen(list(command), env=environment, text=True, **pipes)

    def _line(self, process: Any) -> str:
        return process.stdout.readline() or sys.exit(
            f"a probe ended with {process.wait()}:\n{(self._scratch / 'errors').read_text()[-3000:]}"
        )

    def _in_turns(self, contenders: Mapping[str, Callable[[], dict[str, float]]], count: int) -> Rounds:
        """A first round, which fills the caches, does not count."""
        rounds: Rounds = {name: [] for name in contenders}
        for number in range(1 + count):
            for name in list(contenders)[:: (-1) ** number]:
                time.sleep(_PAUSE_SECONDS)
                rounds[name].append(contenders[name]())
        return {name: figures[1:] for name, figures in rounds.items()}

    def _rates(self, setups: Mapping[str, tuple[str, str]], threads: int, *lengths: int, **others: Any) -> Rounds:
        def ask(process: Any) -> dict[str, float]:
            print(file=process.stdin, flush=True)
            return json.loads(self._line(process))

        with ExitStack() as stack:
            processes = {
                name: stack.enter_context(self._launch("rounds", *setup, threads, *lengths))
                for name, setup in setups.items()
            }
            contenders = {name: partial(ask, process) for name, process in processes.items()}
            return self._in_turns(contenders | others, self._arguments.rounds)

    def speed(self) -> Iterator[Row]:
        for kind, threads in product(self._arguments.kinds, self._arguments.threads):
            setups = {runtime: (runtime, kind) for runtime in self._runtimes}
            measure = read_bandwidth(threads)
            rounds = self._rates(setups, threads, PROMPT_TOKENS, ANSWER_TOKENS, memory=lambda m=measure: {"rate": m()})
            bandwidth = statistics.median(figures["rate"] for figures in rounds.pop("memory"))
            yield _compared(kind, threads, f"prefill of {PROMPT_TOKENS}, tokens/s", rounds, "prefill")
            yield (row := _compared(kind, threads, "decode, tokens/s", rounds, "decode"))
            read = row[OURS] * bytes_per_token(self._file(OURS, kind), PROMPT_TOKENS + ANSWER_TOKENS // 2)
            title = f"decode, % of the memory's {bandwidth / 1e9:.1f} GB/s"
            yield _compared(kind, threads, title, {OURS: [{"share": 100 * read / bandwidth}]}, "share")

    def start(self) -> Iterator[Row]:
        """From starting Python to the first piece of a chat's answer. The files are in the system's cache."""

        def chat(runtime: str, kind: str, threads: int, cache: str) -> dict[str, float]:
            shutil.rmtree(self._scratch / "cold", ignore_errors=True)
            start = time.perf_counter()
            with self._launch("chat", runtime, kind, threads, cache=cache) as process:
                self._line(process)
                return {"first": 1e3 * (time.perf_counter() - start)} | json.loads(self._line(process))

        for kind, threads in product(self._arguments.kinds, self._arguments.threads):
            for cache, count in (("warm", self._arguments.rounds), ("cold", self._arguments.cold_rounds)):
                contenders = {runtime: partial(chat, runtime, kind, threads, cache) for runtime in self._runtimes}
                if count:
                    rounds = self._in_turns(contenders, count)
                    yield _compared(kind, threads, f"first token, {cache}, ms", rounds, "first")
                    yield _compared(kind, threads, f"peak memory, {cache}, MB", rounds, "peak")

    def cache(self) -> Iterator[Row]:
        """Over the 32 places around 100."""
        for threads in self._arguments.threads:
            rounds = self._rates({"1,024": (OURS, "int4"), "4,096": (OURS, "int4_4096")}, threads, 84, 32)
            short, long = ([1e3 / figures["decode"] for figures in each] for each in rounds.values())
            yield {
                "figure": "decode at place 100, int4, ms",
                "threads": threads,
                "cache of 1,024": round(statistics.median(short), 2),
                "cache of 4,096": round(statistics.median(long), 2),
                "ratio": _ratio(long, short),
            }


def bytes_per_token(path: Path, place: int) -> int:
    """What a decode must read: each matrix and its scales as the file stores them, and the caches up to `place`."""
    model = nnkiln.load(path)
    signature = signature_named(model, "decode")
    graph = model.subgraphs[signature.subgraph]
    matrices = [graph.tensors[op.inputs[1]] for op in graph.operators if op.name == "FULLY_CONNECTED"]
    scales = (each.quantization for each in matrices if each.quantization)
    weights = sum(each.data.size for each in matrices) + sum(q.scales.size * (2 if q.block_size else 4) for q in scales)
    caches = sum(graph.tensors[number].nbytes for name, number in signature.inputs.items() if name in signature.outputs)
    return weights + caches * place // graph.tensors[signature.inputs["mask"]].shape[-1]


def _ratio(ours: list[float], theirs: list[float]) -> float:
    return round(statistics.median(a / b for a, b in zip(ours, theirs, strict=True)), 2)


def _compared(kind: str, threads: int, title: str, rounds: Rounds, figure: str) -> Row:
    series = {name: [figures[figure] for figures in each] for name, each in rounds.items()}
    row: Row = {"weights": kind, "figure": title, "threads": threads}
    row |= {name: round(statistics.median(series[name]), 1) if name in series else None for name in RUNTIMES}
    return row | {f"÷ {name}": _ratio(series[OURS], series[name]) if name in series else None for name in RUNTIMES[1:]}


SECTIONS = {"speed": Bench.speed, "start": Bench.start, "cache": Bench.cache}


def run_sections(sections: Mapping[str, Callable[[], Iterator[Row]]], json_path: Path | None) -> None:
    results: dict[str, Any] = {"cpu": cpu_name(), "instruction_set": chosen_isa().name}
    print(f"{results['cpu']}, {results['instruction_set']}\n")
    for name, section in sections.items():
        if rows := results.setdefault(name, list(section())):
            texts = sum(isinstance(value, str) for value in rows[0].values())
            cells = (["" if value is None else value for value in row.values()] for row in rows)
            print(table(list(rows[0]), cells, texts), end="\n\n", flush=True)
    if json_path:
        json_path.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--made", type=Path, default=DEFAULT_FOLDER, help="what make_language_models.py filled")
    parser.add_argument("--kinds", nargs="+", choices=["int8", "int4"], default=["int8", "int4"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--peers", nargs="*", choices=RUNTIMES[1:], default=RUNTIMES[1:])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold-rounds", type=int, default=2, help="of a start with empty caches; may be 0")
    parser.add_argument("--json", type=Path, help="write all figures here")
    arguments = parser.parse_args()
    if not SECTIONS.keys() >= set(arguments.sections) or min(arguments.rounds, *arguments.threads) < 1:
        parser.error(f"the sections are {', '.join(SECTIONS)}, and --rounds and --threads must be positive")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch))
        run_sections({name: partial(SECTIONS[name], bench) for name in arguments.sections or SECTIONS}, arguments.json)


if __name__ == "__main__":
    main()
