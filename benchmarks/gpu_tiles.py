"""Times many tiles in the networks of the GPU benchmark, and fits the costs of the model that chooses them.

    python benchmarks/gpu_tiles.py tiles.jsonl --seconds 60 [MODEL...]

Each trial compiles a network with the model's expectations shaken at random, and profiles it. Processes compile side
by side, and take turns on the device. The file keeps the trials, so `--seconds 0` only fits again.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import time
import zlib
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from gpu_networks import ARCHITECTURES, Network

import nnkiln
from nnkiln.backends.opencl import OpenClBackend
from nnkiln.backends.opencl.image import launches_in
from nnkiln.backends.opencl.kernels import tile_costs, tiling
from nnkiln.backends.opencl.kernels.tiles import Problem, Tile
from nnkiln.runtime import Network as Compiled
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.profiler import Profiler
from nnkiln.runtime.settings import Settings

_RUNS = 3
_CYCLES_PER_SECOND = 1.75e9
_NEARNESS = 0.3  # how firmly a cost that the trials say little about stays where it is


def _shaken(seed: int, spread: float) -> Any:
    """Layers that are alike are shaken alike, so that they still share functions."""

    def cycles(tile: Any, problem: Problem, device: Any) -> Any:
        def noise(key: object, *numbers: Any) -> Any:
            table = np.random.default_rng([seed, zlib.crc32(repr(key).encode())]).normal(0, spread, 4093)
            return table[sum(number * 521**at for at, number in enumerate(numbers)) % table.size]

        kind = problem.likeness, problem.has_window
        function = tile.rows * tile.columns, tile.ahead, tile.staged, tile.items, tile.across
        logarithm = noise(kind, *function) + (noise(kind, tile.staged) + noise(problem, tile.down, *function)) / 2
        return tile_costs.cycles(tile, problem, device) * np.exp(logarithm)

    return cycles


def _try_tiles(case: Any, turn: Any, deadline: float, path: Path) -> None:
    model, rng = Network(*case).model if isinstance(case, tuple) else nnkiln.load(case), np.random.default_rng()
    backend, problems = OpenClBackend(), []
    while time.time() < deadline:
        shaken = _shaken(int(rng.integers(1 << 30)), rng.uniform(0.03, 0.25))
        trying = backend.trying(tiling.choose_tiles(problems, backend.device, shaken))
        engine = Engine(SharedCode(model, Settings("opencl", strict=True), backend=trying), None)
        inputs = [rng.uniform(0, 100, spec.shape).astype(spec.dtype) for spec in Compiled(engine).inputs]
        profiler = Profiler(_RUNS)
        engine.stage([array.shape for array in inputs], inputs)
        with turn:
            for _ in range(_RUNS + 1):
                profiler.run(engine, inputs, None, None)
        region = profiler.samples[0].steps[0][0]
        nanoseconds, counts = np.median([sample.steps[0][1] for sample in profiler.samples], axis=0).T
        launches = [launch for launch in launches_in(region.executable.image.commands) if launch.tiled]
        problems = [launch.tiled[0] for launch in launches]
        with turn, path.open("a") as stream:
            for launch in launches:
                seconds = nanoseconds[launch.number] / counts[launch.number] / 1e9
                print(json.dumps([*map(astuple, launch.tiled), backend.device.compute_units, seconds]), file=stream)


def fit(trials: list[Any]) -> None:
    """By Gauss and Newton, on logarithms. Errors count once as they are, and twice against the layer's other tiles."""
    times: defaultdict[Problem, defaultdict[Tile, list[float]]] = defaultdict(lambda: defaultdict(list))
    for problem, tile, _, seconds in trials:
        times[Problem(*problem)][Tile(*tile)].append(seconds * _CYCLES_PER_SECOND)
    device = SimpleNamespace(compute_units=trials[0][2])
    pairs = [(problem, tile) for problem, own in times.items() for tile in own]
    counted = [tile_costs.counts(tile, problem, device) for problem, tile in pairs]
    counts = [np.array([each[name] for each in counted], float) for name in tile_costs.COSTS]
    measured = np.log([np.median(times[problem][tile]) for problem, tile in pairs])
    layers = np.repeat(np.arange(len(times)), list(map(len, times.values())))
    first = np.log([tile_costs.LAUNCH_CYCLES, *itertools.chain(*tile_costs.COSTS.values())])

    def parted(logarithms: Any) -> list[Any]:
        return np.split(np.exp(logarithms), np.cumsum([1, *map(len, tile_costs.COSTS.values())])[:-1])

    def expected(logarithms: Any) -> Any:
        launch, *costs = parted(logarithms)
        return np.log(launch + np.linalg.norm(list(map(np.dot, counts, costs)), axis=0))

    def errors(logarithms: Any) -> Any:
        own = expected(logarithms) - measured
        relative = own - (np.bincount(layers, own) / np.bincount(layers))[layers]
        return np.concatenate([own, 2 * relative, _NEARNESS * (logarithms - first)])

    def report(logarithms: Any) -> str:
        guesses = expected(logarithms)
        own = [layers == layer for layer in range(len(times))]
        lost = np.mean([measured[each][guesses[each].argmin()] - measured[each].min() for each in own])
        return f"error {np.std(guesses - measured):.0%}, and the favourite is {lost:.1%} slower than the best"

    fitted = first
    for _ in range(60):
        now = errors(fitted)
        slopes = np.array([(errors(fitted + step) - now) / 1e-4 for step in 1e-4 * np.eye(first.size)]).T
        fitted = fitted - np.clip(np.linalg.lstsq(slopes, now, rcond=None)[0] / 2, -0.3, 0.3)
    print(f"# {len(pairs):,} tiles of {len(times)} layers. Before: {report(first)}. After: {report(fitted)}.")
    launch, *costs = ([float(f"{cost:.2g}") for cost in part] for part in parted(fitted))
    print(f"LAUNCH_CYCLES = {launch[0]:.0f}\nCOSTS = {dict(zip(tile_costs.COSTS, map(tuple, costs), strict=True))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trials", type=Path, help="gets one more line for each launch that is timed")
    parser.add_argument("models", type=Path, nargs="*", help="to try as well")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ["NNKILN_CACHE_MB"] = "0"
    spawn, deadline = multiprocessing.get_context("spawn"), time.time() + options.seconds
    cases = itertools.cycle([*options.models, *((name, n) for n in options.batches for name in ARCHITECTURES)])
    shared = spawn.Lock(), deadline, options.trials
    workers = [
        spawn.Process(target=_try_tiles, args=(next(cases), *shared))
        for _ in range(options.processes if options.seconds else 0)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    fit(list(map(json.loads, options.trials.read_text().splitlines())))


if __name__ == "__main__":
    main()
