import numpy as np
import pytest
from support import BACKENDS, check, check_refused, const, f32, given, i32, i64, single_op

import nnkiln
from nnkiln.formats import serialize

SEEDS = [(1, 0), (0, 7), (-5, -(2**31)), (2**40 + 3, 2**33 + 1)]


@pytest.mark.parametrize(("seed", "seed2"), SEEDS)
@pytest.mark.parametrize("shape", [(), (3, 13), (0,)])
def test_uniform_numbers_go_on_from_run_to_run(shape, seed, seed2):
    check(single_op("RANDOM_UNIFORM", [const(shape, i32())], f32(), seed=seed, seed2=seed2), runs=3, atol=0, ulps=0)


@pytest.mark.parametrize("shape", [(2,), (5, 202)])
def test_normal_numbers(shape):
    check(single_op("RANDOM_STANDARD_NORMAL", [const(shape)], f32(), seed=3, seed2=4), runs=3)


@pytest.mark.parametrize("output", [i32, i64])
@pytest.mark.parametrize(("logits", "samples"), [(f32(3, 11), 50), (f32(1, 1), 3), (f32(3, 4, span=(-900, 900)), 5)])
def test_multinomial(logits, samples, output):
    check(single_op("MULTINOMIAL", [logits, const(samples)], output(), seed=3, seed2=4), runs=3)


def test_multinomial_skips_what_is_not_finite():
    logits = given([[np.inf, 0, np.nan, 1], [-np.inf, np.nan, np.inf, -np.inf]])
    check(single_op("MULTINOMIAL", [logits, const(9)], i64(), seed=1, seed2=1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_a_seeded_stream_repeats(backend):
    def network(seed):
        return nnkiln.compile(serialize(single_op("RANDOM_UNIFORM", [const([8])], f32(), seed=seed)), backend=backend)

    assert not np.array_equal(network(0).run(), network(0).run())
    seeded = network(5)
    first, second = seeded.run(), seeded.clone().run()
    np.testing.assert_array_equal(seeded.run(), second)
    seeded.reset()
    np.testing.assert_array_equal(seeded.run(), first)


def test_refused():
    check_refused(single_op("RANDOM_UNIFORM", [const([2])], i32(), seed=1), "must be float32")
    check_refused(single_op("MULTINOMIAL", [f32(2, 0), const(1)], i64(), seed=1), "one class or more")
    check_refused(single_op("MULTINOMIAL", [f32(2, 2), const(-1)], i64(), seed=1), "cannot draw")
