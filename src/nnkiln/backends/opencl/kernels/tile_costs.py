"""How long a tile takes on the busiest compute unit. Of five things that go on at once, the longest decides.

Each is a sum of counts times their costs. Those are cycles of an NVIDIA multiprocessor, which
`benchmarks/gpu_tiles.py` fits to the times of many tiles.
"""

from typing import Any

import numpy as np

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels.tiles import BOTH, DIRECT, STEP, Problem

LAUNCH_CYCLES = 3000
COSTS = {
    "issuing": (0.25, 1, 4.5, 4.5, 0.75, 0.25, 3, 20, 0.4, 0.5, 0.25),
    "loading": (5, 4, 8, 4, 2, 2),
    "fetching": (0.4, 0.05, 0.4, 0.1),
    "streaming": (0.25, 0.25, 0.25),
    "waiting": (1300, 450, 40, 1.3, 80, 8, 8, 12, 2),
}
_REGISTERS, _RESIDENT_ITEMS, _RESIDENT_BYTES = 65536, 2048, 200_000  # of a compute unit
_BYTES_PER_CYCLE, _LEAST_CYCLES = 14, 3500  # the second to fill a device, load, store and drain it


def cycles(tile: Any, problem: Problem, device: Device) -> Any:
    parts = (sum(map(np.multiply, COSTS[name], own)) for name, own in counts(tile, problem, device).items())
    return LAUNCH_CYCLES + sum(part * part for part in parts) ** 0.5


def copy_cycles(nbytes: int, device: Device) -> float:
    """Of a launch that does little but read and write so much."""
    return LAUNCH_CYCLES + _LEAST_CYCLES + nbytes / (_BYTES_PER_CYCLE * device.compute_units)


def counts(tile: Any, problem: Problem, device: Device) -> dict[str, list[Any]]:
    """`tile` may hold arrays."""
    layers, fed, is_split = float(problem.layers), problem.fed, tile.slices > 1
    tiles = layers * -(-problem.rows // tile.height) * -(-problem.columns // tile.width)
    groups, chunks = np.ceil(tiles / device.compute_units), -(-problem.steps // tile.steps)
    sums, weights = tile.rows * tile.columns, tile.held_weights
    products, finishing = STEP * sums * tile.ahead, problem.epilogue * np.maximum(sums / tile.slices, STEP)
    loaded, computed = tile.held_pixels * problem.loads * (not fed), tile.held_pixels * fed
    windows, scattered = loaded * problem.has_window, loaded * (tile.staged == DIRECT)
    staged = tile.ahead * (tile.rows * (tile.staged != DIRECT) + tile.columns * (tile.staged == BOTH))

    registers = np.minimum(32 + 1.6 * sums + 4 * (tile.held_pixels * (not fed) + weights) + 24 * bool(fed), 255)
    resident = np.minimum(_REGISTERS / registers, _RESIDENT_ITEMS) // tile.items
    resident = np.clip(resident, 1, np.maximum(_RESIDENT_BYTES // (tile.local_bytes(problem) + 1024), 1))
    warps, waves = groups * -(-tile.items // 32), np.ceil(groups / resident)
    rounds, trips, depth = warps * chunks, waves * chunks, groups * problem.steps * 1.0
    own_depth, share = (
        STEP * problem.steps / (9 if problem.has_window and not fed else 1),
        layers / device.compute_units,
    )
    return {
        "issuing": [
            *(rounds * n for n in (products, loaded - windows, windows, computed, weights, staged, 1)),
            *(warps * n for n in (1, sums, sums * is_split, problem.epilogue * sums / tile.slices)),
        ],
        "loading": [*(rounds * n for n in (scattered, loaded - scattered, computed, weights, staged)), warps * sums],
        "fetching": [
            depth * tile.height,
            depth * tile.height * fed,
            depth * tile.width,
            groups * sums * tile.items / tile.slices,
        ],
        "streaming": [
            share * problem.rows * own_depth,
            share * problem.rows * problem.columns,
            share * problem.columns * problem.steps * STEP,
        ],
        "waiting": [
            waves,
            *(trips * n for n in (1, tile.staged != DIRECT, products, computed, loaded + weights)),
            *(waves * n for n in (sums, tile.slices, finishing)),
        ],
    }
