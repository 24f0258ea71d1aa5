"""The C back end against the reference, in turns and on one thread: `python benchmarks/c_backend.py MODEL...`."""

import os
import sys
import time
from functools import partial
from pathlib import Path

os.environ |= {"OPENBLAS_NUM_THREADS": "1", "NNKILN_CACHE_MB": "0"}

import nnkiln
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.samples import sample_inputs
from nnkiln.tools.bench.timing import interleave


def row(path: Path) -> str:
    model, start = nnkiln.load(path), time.perf_counter()
    compiled = nnkiln.compile(model, "c", strict=True)
    compiling, subgraph = time.perf_counter() - start, model.subgraphs[0]
    inputs = sample_inputs(subgraph.tensors[number] for number in subgraph.inputs)
    networks = {"c": compiled, "reference": nnkiln.compile(model, "reference")}
    ours, theirs = interleave({name: partial(net.run, *inputs) for name, net in networks.items()}, 1, 5).values()
    times = " | ".join(f"{1000 * each.seconds.median:.1f}" for each in (ours, theirs))
    return f"| {path.stem} | {times} | {ours.speedup_over(theirs).median:.1f}× | {compiling:.1f} |"


if __name__ == "__main__":
    print(f"{cpu_name()}\n\n| model | c, ms | reference, ms | speed-up | compiling, s |\n|---|--:|--:|--:|--:|")
    for argument in sys.argv[1:]:
        print(row(Path(argument)), flush=True)
