"""Times many tiles on each distinct convolution of the GPU benchmark, to check and to fit the model that picks them.

    python benchmarks/gpu_tiles.py --seconds 120 --json tiles.jsonl

Processes compile side by side, and take turns on the device.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import statistics
import time
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from gpu_networks import ARCHITECTURES, Network

from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.codegen import prepare, program_source
from nnkiln.backends.opencl.devices import choose_device
from nnkiln.backends.opencl.dialect import OpenClC
from nnkiln.backends.opencl.image import ALIGNMENT
from nnkiln.backends.opencl.kernels import tiling
from nnkiln.backends.opencl.kernels.contraction import generate_contraction
from nnkiln.backends.opencl.kernels.operands import operands_of
from nnkiln.backends.opencl.writer import KernelWriter
from nnkiln.compiler.ir import Contraction
from nnkiln.compiler.lowering import lower_region
from nnkiln.ops.state import State
from nnkiln.transform.specialize import Specializer

_TILES_AT_ONCE = 4
_BUFFER_BYTES = 160 << 20  # holds any tensor of these networks
_MOST_BUFFERS = 5
_turn: Any = None


@cache
def layers(batches: tuple[int, ...]) -> list[Contraction]:
    found = {}
    for name, batch in itertools.product(ARCHITECTURES, batches):
        model = Network(name, batch).model
        graph = model.subgraphs[0]
        inputs = {number: graph.tensors[number] for number in graph.inputs}
        nodes, _ = Specializer(model).walk(0, list(inputs.values()), State().layout).advance()
        for kernel in prepare(lower_region(nodes, inputs, graph.outputs)[0], half=False).kernels():
            if isinstance(kernel, Contraction):
                found[kernel.output.shape, kernel.weights.shape] = kernel
    return list(found.values())


@cache
def _queue_and_arena() -> tuple[Any, Any]:
    queue = cl.CommandQueue(driver.context(0), properties=cl.command_queue_properties.PROFILING_ENABLE)
    arena = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, _BUFFER_BYTES * _MOST_BUFFERS)
    with _turn:
        cl.enqueue_fill_buffer(queue, arena, np.float32([0.37, -0.61, 0.013, 0.2]), 0, arena.size).wait()
    return queue, arena


def _time_some(task: tuple[tuple[int, ...], int, int]) -> list[dict[str, Any]]:
    """The first rounds take the model's favourites in order, and later ones look further and further afield."""
    batches, layer, round = task
    kernel, device = layers(batches)[layer], choose_device(None)
    dialect = OpenClC(device)
    problem = operands_of(kernel, KernelWriter(dialect), half=False).problem
    ranked = sorted(tiling.candidates(problem, device), key=lambda tile: tiling.cycles(tile, problem, device))
    pool = ranked[_TILES_AT_ONCE * round :][: _TILES_AT_ONCE * (1 + round**2)] or ranked
    tiles = random.Random(round).sample(pool, min(_TILES_AT_ONCE, len(pool)))
    codes = [generate_contraction(operands_of(kernel, KernelWriter(dialect), half=False), tile) for tile in tiles]
    program = driver.build(0, program_source({f"k{n}": code for n, code in enumerate(codes)}, dialect), "")
    (queue, arena), rows = _queue_and_arena(), []
    for number, (tile, code) in enumerate(zip(tiles, codes, strict=True)):
        function = cl.Kernel(program, f"k{number}")
        offsets = np.arange(len(code.buffers + code.arguments), dtype=np.uint32) * np.uint32(_BUFFER_BYTES // ALIGNMENT)
        inner, outer = np.split(offsets, [len(code.buffers)])
        for position, value in enumerate([arena, arena, arena, np.int32(0), *inner, *[arena] * len(outer), *outer]):
            function.set_arg(position, value)
        with _turn:
            sizes = (code.groups * code.items,), (code.items,)
            events = [cl.enqueue_nd_range_kernel(queue, function, *sizes) for _ in range(7)]
            queue.finish()
        microseconds = statistics.median(event.profile.end - event.profile.start for event in events[2:]) / 1e3
        row = {"layer": layer, "problem": astuple(problem), "tile": astuple(tile), "round": round}
        rows.append(row | {"expected_cycles": tiling.cycles(tile, problem, device), "us": microseconds})
    return rows


def _share(turn: Any) -> None:
    global _turn
    _turn = turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--json", type=Path, required=True, help="gets one line for each tile that was timed")
    options = parser.parse_args()
    deadline, batches = time.monotonic() + options.seconds, tuple(options.batches)
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(os.cpu_count(), _share, [spawn.Lock()]) as pool, options.json.open("w") as stream:
        tasks = [(batches, layer, round) for round in range(40) for layer in range(len(layers(batches)))]
        for rows in pool.imap_unordered(_time_some, tasks):
            stream.writelines(f"{json.dumps(row)}\n" for row in rows)
            if time.monotonic() > deadline:
                break


if __name__ == "__main__":
    main()
