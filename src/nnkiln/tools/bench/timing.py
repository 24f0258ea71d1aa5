"""Times several callables against each other.

A machine's speed drifts with its temperature and its other work, so the contenders take turns in short rounds, and a
speed-up is worked out within each round. The figures are medians over the rounds, with their quartiles.
"""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spread:
    median: float
    low: float  # the middle half of the rounds lies from here to `high`
    high: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Spread":
        return Spread(*np.quantile(samples, [0.5, 0.25, 0.75]).tolist())


@dataclass(frozen=True)
class Timing:
    rounds: tuple[float, ...]  # the seconds that one call took in each round
    calls_per_round: int

    @property
    def seconds(self) -> Spread:
        return Spread.of(self.rounds)

    def speedup_over(self, other: "Timing") -> Spread:
        return Spread.of([theirs / ours for ours, theirs in zip(self.rounds, other.rounds, strict=True)])


def wait_for_other_threads(patience: float = 0.3) -> None:
    """Return once the rest of this process is idle. A runtime's workers spin for a while after its last call."""
    step = 0.01  # other threads' time is booked at the scheduler's ticks
    for _ in range(round(patience / step)):
        before = time.process_time()
        time.sleep(step)
        if time.process_time() - before < step / 10:
            return


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    seconds: float = 1.0,
    rounds: int = 15,
    clock: Callable[[], float] = time.perf_counter,
    settle: Callable[[], None] | None = None,
) -> dict[str, Timing]:
    """Time each contender for about `seconds` in all, and for at least one call a round. Each turn follows `settle`."""

    def turn(call: Callable[[], object], count: int) -> float:
        if settle:
            settle()
        call()  # untimed: the last contender has filled the caches
        start = clock()
        for _ in range(count):
            call()
        return (clock() - start) / count

    def calls_per_round(call: Callable[[], object]) -> int:
        count, share = 1, seconds / rounds
        while (each := turn(call, count)) * count < share / 4:
            count *= 4
        return max(1, round(share / each))

    collecting = gc.isenabled()
    gc.disable()
    try:
        counts = {name: calls_per_round(call) for name, call in contenders.items()}
        times: dict[str, list[float]] = {name: [] for name in contenders}
        names = list(contenders)
        for _ in range(rounds):
            for name in names:
                times[name].append(turn(contenders[name], counts[name]))
            names.reverse()  # so that none always goes first
    finally:
        if collecting:
            gc.enable()
    return {name: Timing(tuple(times[name]), counts[name]) for name in contenders}
