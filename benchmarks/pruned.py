"""Times pointwise layers with zeros at random against the same layers without, in CPU time on one thread.

    NNKILN_ISA=avx2 python benchmarks/pruned.py

It prints Markdown: on how many layers the cost model chose the kernel that skips zeros, and the share of the time left.
"""

import time
from dataclasses import replace

import numpy as np
from operators import F32, I8, layer, sample, window
from report import table

import nnkiln
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.graph import DType
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.timing import interleave

# An image's side, and the channels in and out.
LAYERS = (
    (48, 16, 64),
    (48, 64, 16),
    (24, 128, 32),
    (24, 32, 128),
    (12, 192, 48),
    (6, 96, 384),
    (14, 512, 512),
    (7, 960, 160),
)


def share_of_time(dtype: DType, zeros: float, side: int, depth: int, channels: int) -> float | None:
    """None if the layer keeps the dense kernel."""
    case = layer("CONV_2D", dtype, (1, side, side, depth), (channels, 1, 1, depth), **window(1))
    (x, w, bias), rng = case.operands, np.random.default_rng(0)
    thinned = replace(case, operands=[x, w.with_value(w.value * (rng.random(w.shape) > zeros)), bias])
    array, (whole, pruned) = sample(x, rng), (nnkiln.compile(each.model(), threads=1) for each in (case, thinned))
    if not any(row.kernel.startswith("sparse") for row in pruned.profile(array, runs=1)):
        return None
    calls = {"dense": lambda: whole.run(array), "sparse": lambda: pruned.run(array)}
    dense, sparse = interleave(calls, 0.05, 15, time.thread_time).values()
    return dense.speedup_over(sparse).median


def main() -> None:
    rows = []
    for dtype, zeros in (F32, 0.7), (F32, 0.9), (I8, 0.9):
        shares = [share for sizes in LAYERS if (share := share_of_time(dtype, zeros, *sizes))]
        span = f"{min(shares):.2f} to {max(shares):.2f}" if shares else "-"
        rows.append((dtype, f"{zeros:.0%}", f"{len(shares)} of {len(LAYERS)}", span))
    print(f"{cpu_name()}, {chosen_isa().name}.\n")
    print(table(["weights", "zeros", "layers", "time"], rows))


if __name__ == "__main__":
    main()
