"""The clock is a stand-in that each call advances, so nothing here depends on the machine's speed."""

import gc
from itertools import groupby

import pytest

from nnkiln.tools.bench.timing import Spread, interleave


class Machine:
    def __init__(self, slowdown_per_second=0.0):
        self.now, self.slowdown, self.calls = 0.0, slowdown_per_second, []

    def work(self, name, seconds):
        def call():
            assert not gc.isenabled()
            self.calls.append(name)
            self.now += seconds * (1 + self.slowdown * self.now)

        return call

    def time(self, seconds, rounds, **costs):
        contenders = {name: self.work(name, cost) for name, cost in costs.items()}
        return interleave(contenders, seconds, rounds, clock=lambda: self.now)


def test_contenders_take_equal_turns_in_alternating_order():
    machine = Machine()
    timings = machine.time(0.4, 4, quick=0.001, slow=0.004)
    assert timings["quick"].rounds == pytest.approx([0.001] * 4)
    assert (timings["quick"].calls_per_round, timings["slow"].calls_per_round) == (100, 25)
    assert [name for name, _ in groupby(machine.calls)][2:] == ["quick", "slow", "quick", "slow", "quick"]
    assert gc.isenabled()


def test_a_drifting_machine_widens_the_times_but_not_the_speedup():
    timings = Machine(slowdown_per_second=0.5).time(1, 20, ours=0.001, theirs=0.002)
    assert timings["ours"].seconds.high > 1.5 * timings["ours"].seconds.low
    assert timings["ours"].speedup_over(timings["theirs"]).median == pytest.approx(2, rel=0.03)


def test_a_call_longer_than_the_budget_still_gets_every_round():
    assert Machine().time(0, 3, slow=5)["slow"].rounds == (5, 5, 5)


def test_spread_is_the_median_and_the_quartiles():
    assert Spread.of([100, 2, 3, 1, 4]) == Spread(3, 2, 4)
