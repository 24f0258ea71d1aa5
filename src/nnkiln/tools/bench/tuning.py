"""Finds faster tiles for a model's layers on an OpenCL device.

A round compiles the model with each layer's next candidate, and runs it in turns with the model as it was. So a kernel
is timed where it runs, among its neighbours, and a device whose clock drifts affects both alike.
"""

import gc
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from nnkiln.backends.opencl import OpenClBackend
from nnkiln.backends.opencl.executable import OpenClExecutable
from nnkiln.backends.opencl.image import Launch, launches_in
from nnkiln.backends.opencl.kernels.tiles import Problem, Tile
from nnkiln.backends.opencl.tuning import Search
from nnkiln.graph import Array, BackendError, InputError, Model
from nnkiln.runtime import Network
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.profiler import Profiler
from nnkiln.runtime.settings import Settings
from nnkiln.runtime.steps import Region
from nnkiln.tools.bench.timing import Spread, interleave

_FASTER = 0.97  # of the time before, in three runs of four
_LEAST_SHARE = 0.003  # of the kernels' time, for a layer to be tuned
_FIRST_PAIRS, _CONFIRMING_PAIRS = 3, 11  # of runs; a candidate that looks faster is measured afresh
_MOST_BARREN_ROUNDS = 24
_ERRORS = {"float32": 1e-3, "float16": 3e-2}  # of an output's largest value, beyond which a kernel must be wrong

_Tiles: TypeAlias = Mapping[Problem, Tile]


@dataclass
class Outcome:
    """It fills in as the tuning goes on."""

    layers: int = 0  # that are tuned, each shape counted once
    tried: int = 0  # tiles
    refused: int = 0  # of those: the driver did not take them, or gave wrong results
    winners: dict[Problem, Tile] = field(default_factory=dict)
    before: Spread | None = None  # the seconds of a run
    after: Spread | None = None


class _Trial:
    """The model with some tiles in place of the usual ones."""

    def __init__(self, engine: Engine, inputs: Sequence[Array]) -> None:
        self._engine, self._inputs, self._profiler = engine, inputs, Profiler(1)
        self._launches: dict[Region, list[Launch]] = {}
        self.tiles: dict[Problem, Tile] = {}  # that did run
        self.outputs = self.first_outputs()

    def first_outputs(self) -> list[Array]:
        self._engine.reset()
        return self._profiler.run(self._engine, self._inputs, None, None)

    def times(self) -> Counter[Problem | None]:
        """Of one run, in nanoseconds. None stands for all kernels without tiles."""
        self._profiler.run(self._engine, self._inputs, None, None)
        times: Counter[Problem | None] = Counter()
        for step, totals in self._profiler.samples[-1].steps:
            if isinstance(step, Region) and isinstance(step.executable, OpenClExecutable):
                if step not in self._launches:
                    self._launches[step] = list(launches_in(step.executable.image.commands))
                for launch in (launch for launch in self._launches[step] if totals[launch.number, 1]):
                    self.tiles.update([launch.tiled] if launch.tiled else [])
                    times[launch.tiled[0] if launch.tiled else None] += int(totals[launch.number, 0])
        return times


class Tuner:
    def __init__(self, model: Model, settings: Settings, signature: str | None, inputs: Sequence[Array]) -> None:
        self._model, self._settings, self._signature = model, settings, signature
        self._inputs = [np.require(array, requirements=["C", "A"]) for array in inputs]
        self._backend = OpenClBackend(settings.device, half=settings.precision == "float16")
        self._keep({})
        self.outcome = Outcome()
        self._ratios: dict[Problem, float] = {}  # of each winner's time to the layer's at the start

    def rounds(self, seconds: float) -> Iterator[None]:
        """Each keeps its winners before it ends. Past `seconds`, no compile or run begins."""
        self._end, outcome = time.monotonic() + seconds, self.outcome
        self._before = self._network()
        self._usual = usual = self._trial({})
        self._is_repeatable = list(map(_same, usual.outputs, usual.first_outputs()))  # random operators are not
        times = usual.times()
        worthwhile = [problem for problem in usual.tiles if times[problem] >= _LEAST_SHARE * times.total()]
        searches = {problem: Search(problem, self._backend.device, usual.tiles[problem]) for problem in worthwhile}
        outcome.layers, barren = len(searches), 0
        while self._has_time() and barren < _MOST_BARREN_ROUNDS:
            tiles = {p: tile for p, search in searches.items() if (tile := search.next(outcome.winners.values()))}
            if not tiles:
                break
            barren += 1
            for won in filter(None, self._winners_among(tiles)):
                self._keep(won)
                outcome.winners |= won
                barren = 0
            for problem, tile in outcome.winners.items():
                searches[problem].best = tile
            yield
        del self._usual

    def compare(self, seconds: float) -> None:
        """Times whole runs, before and after. The winners go again if those have become slower."""
        outcome, networks = self.outcome, {"before": self._before}
        if outcome.winners:
            networks["after"] = self._network()
        timings = interleave({name: partial(each.run, *self._inputs) for name, each in networks.items()}, seconds)
        if outcome.winners and timings["after"].speedup_over(timings["before"]).high < 1:
            self._keep({problem: self._backend.tiles.get(problem) for problem in outcome.winners})
            outcome.winners = {}
        outcome.before, outcome.after = (
            timings["before"].seconds,
            timings["after" if outcome.winners else "before"].seconds,
        )

    def _winners_among(self, tiles: _Tiles) -> Iterator[_Tiles]:
        """Where the driver fails, each half of the tiles is tried by itself."""
        if not self._has_time():
            return
        if trial := self._sound_trial(tiles):
            self.outcome.tried += len(tiles)
            yield self._faster(trial, tiles)
        elif len(tiles) == 1:
            self.outcome.tried += 1
            self.outcome.refused += 1
        else:
            pairs = list(tiles.items())
            for half in (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]):
                yield from self._winners_among(dict(half))

    def _sound_trial(self, tiles: _Tiles) -> _Trial | None:
        gc.collect()  # the last one's memory on the device
        try:
            trial = self._trial(tiles)
        except BackendError:
            self._usual.times()  # this raises if the device is lost
            return None
        pairs = zip(trial.outputs, self._usual.outputs, self._is_repeatable, strict=True)
        error = _ERRORS[self._settings.precision]
        return trial if all(_same(ours, usual, error) for ours, usual, counts in pairs if counts) else None

    def _faster(self, trial: _Trial, tiles: _Tiles) -> _Tiles:
        trial.times()  # a driver may put off some of its work until a kernel's first runs
        hopeful = [problem for problem, tile in tiles.items() if trial.tiles.get(problem) == tile]
        self.outcome.refused += len(tiles) - len(hopeful)  # their groups were too large
        ratios: dict[Problem, Spread] = {}
        for count, is_final in ((_FIRST_PAIRS, False), (_CONFIRMING_PAIRS, True)):
            pairs = [(trial.times(), self._usual.times()) for _ in range(count) if hopeful and self._has_time()]
            if len(pairs) < count:
                return {}
            ratios = {p: Spread.of([(ours[p] + 1) / (usual[p] + 1) for ours, usual in pairs]) for p in hopeful}
            hopeful = [
                problem
                for problem, ratio in ratios.items()
                if (ratio.high if is_final else ratio.median) < _FASTER * self._ratios.get(problem, 1)
            ]
        self._ratios |= {problem: ratios[problem].median for problem in hopeful}
        return {problem: tiles[problem] for problem in hopeful}

    def _keep(self, tiles: Mapping[Problem, Tile | None]) -> None:
        if not (kept := self._backend.kept_tiles).change(tiles):
            why = "cannot be written: set NNKILN_CACHE_DIR" if kept.is_on else "is off: unset NNKILN_CACHE_MB"
            raise InputError(f"tuning keeps its results in the disk cache, which {why}")

    def _has_time(self) -> bool:
        return time.monotonic() < self._end

    def _trial(self, tiles: _Tiles) -> _Trial:
        code = SharedCode(self._model, self._settings, backend=self._backend.trying(tiles))
        return _Trial(Engine(code, self._signature), self._inputs)

    def _network(self) -> Network:
        return Network(Engine(SharedCode(self._model, self._settings), self._signature))


def _same(ours: Array, usual: Array, error: float = 0) -> bool:
    """Only floats may differ, as their sums take another order."""
    if ours.dtype.kind not in "fc" or ours.shape != usual.shape:
        return np.array_equal(ours, usual)
    return np.allclose(ours, usual, 0, error * float(np.abs(usual[np.isfinite(usual)]).max(initial=0)), equal_nan=True)
