"""Dumps Android's conformance cases as .tflite, and runs each file in stock LiteRT and in nnkiln.

    python tests/transform/stock_litert.py [--cases FOLDER] [--every N] [PATTERN]

A run of all the cases also rewrites the figures in docs/convert.md.
"""

import contextlib
import io
import multiprocessing
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from nnapi import conformance
from nnapi.library import Failure, Library
from support import run_litert

import nnkiln
from nnkiln.graph.errors import filtered_warnings
from nnkiln.nnapi.c.build import build_library

PAGE = Path(__file__).parents[2] / "docs/convert.md"
RESOLVERS = {"LiteRT with XNNPACK": "AUTO", "LiteRT's reference kernels": "BUILTIN_REF"}
RUNTIMES = [*RESOLVERS, "nnkiln"]

# Why the cases that end in an operation may fail in LiteRT. Any other failure fails the tests.
REASONS = {
    "QUANTIZED_LSTM": "Its weights are inputs, and LiteRT's integer LSTM needs constants: a custom operator.",
}


class Runner:
    """LiteRT has a process of its own, since some models crash it."""

    def __init__(self, nn, backend="reference"):
        self._backend = backend
        self._nn, self._device = nn, nn.devices()[conformance.REFERENCE]
        self._pool = None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None

    def failures(self, case):
        """A message for each runtime in which the converted case does not pass."""
        with contextlib.ExitStack() as cleanup:
            run = conformance._Run(self._nn, case, self._device, cleanup)
            try:
                contents = self._dump(run, Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
            except (AssertionError, Failure) as error:
                return dict.fromkeys(RUNTIMES, f"it is not converted: {error}")
        inputs = [conformance._elements(operand).reshape(operand["dims"]) for operand in run.inputs if operand["data"]]
        failures = {}
        for runtime in RUNTIMES:
            try:
                outputs = self._outputs(runtime, contents, inputs)
                for y, operand in zip(outputs, run.outputs, strict=True):
                    assert y.dtype == conformance._elements(operand).dtype, f"an output is {y.dtype}"
                conformance._check_outputs(run, [(list(y.shape), y.tobytes()) for y in outputs])
            except (AssertionError, ValueError, RuntimeError, nnkiln.Error) as error:
                failures[runtime] = " ".join(str(error).split())
        return failures

    def _dump(self, run, folder):
        said = io.StringIO()
        with mock.patch.dict(os.environ, NNKILN_NNAPI_DUMP=str(folder)), contextlib.redirect_stderr(said):
            model = run.build(run.case["main"])
            self._nn.ok.Model_finish(model)
            run.compute(model, "compute")
        files = list(folder.iterdir())
        assert len(files) == 1, said.getvalue()
        return files[0].read_bytes()

    def _outputs(self, runtime, contents, inputs):
        if runtime not in RESOLVERS:
            with filtered_warnings("ignore", nnkiln.FallbackWarning):
                return nnkiln.compile(contents, backend=self._backend).run(*inputs)
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _be_quiet)
        try:
            return self._pool.submit(run_litert, contents, inputs, RESOLVERS[runtime]).result()
        except BrokenProcessPool:
            self.close()
            raise RuntimeError("it crashes") from None


def _be_quiet():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def valid_cases(step=1, path=conformance.CASES):
    return [case for case in conformance.load_cases(0, step, path=path) if not case["expect_failure"]]


def subject(case):
    """The operation that a case is about. Many cases also have an ADD before each input."""
    operations = [operation["type"] for operation in case["main"]["operations"]]
    return next((name for name in reversed(operations) if name != "ADD"), "ADD")


def figures(cases, failures):
    """The page's generated part. `failures` are by the case's name."""
    total = len(cases)
    counts = Counter(runtime for found in failures.values() for runtime in found)
    counts["LiteRT, both ways"] = sum(bool(found.keys() & RESOLVERS) for found in failures.values())
    lines = [f"| runtime | cases passed, of {total:,} | share |", "|---|---|---|"]
    for runtime in [*RESOLVERS, "LiteRT, both ways", "nnkiln"]:
        lines.append(f"| {runtime} | {total - counts[runtime]:,} | {1 - counts[runtime] / total:.2%} |")
    remainders = defaultdict(Counter)
    for case in cases:
        remainders[subject(case)].update([*failures[case["name"]], "cases"])
    lines += [
        "",
        "| operation | cases | fail with XNNPACK | fail in the reference kernels | reason |",
        "|---" * 5 + "|",
    ]
    for name, count in sorted(remainders.items()):
        if count.keys() & RESOLVERS:
            cells = [f"`{name}`", count["cases"], *(count[runtime] for runtime in RESOLVERS), REASONS.get(name, "?")]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _library(folder):
    return Library(build_library(Path(folder))[0])


def main():
    parser = conformance.case_parser(__doc__)
    parser.add_argument("--backend", default="reference", help="of nnkiln, for the converted files")
    options = parser.parse_args()
    os.environ.setdefault("NNKILN_CACHE_MB", "0")  # thousands of small programs would push out the user's own
    cases = [case for case in valid_cases(options.every, options.cases) if re.search(options.pattern, case["name"])]
    failures = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Runner(_library(folder), options.backend)) as runner,
    ):
        for case in cases:
            failures[case["name"]] = runner.failures(case)
            for runtime, message in failures[case["name"]].items():
                print(f"{subject(case)}: {case['name']} in {runtime}: {message}", flush=True)
    text = figures(cases, failures)
    print(text)
    if not options.pattern and options.every == 1 and options.backend == "reference":
        generated = r"(?s)(?<=<!-- generated -->\n).*(?=\n<!-- end -->)"
        PAGE.write_text(re.sub(generated, lambda _: text, PAGE.read_text()))


if __name__ == "__main__":
    main()
