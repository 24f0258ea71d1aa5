"""The compiled functions against correctly rounded ones, over every exponent and with no absolute tolerance."""

import numpy as np
import pytest
from support import check, f32, given, single_op

import nnkiln

RNG = np.random.default_rng(0)
ANY_BITS = RNG.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
USUAL = np.r_[RNG.uniform(-110, 110, 50_000), RNG.normal(0, 3, 50_000)].astype(np.float32)
VALUES = np.r_[np.where(np.isnan(ANY_BITS), np.nan, ANY_BITS), USUAL].astype(np.float32)
SUBNORMAL_STEP = 1.5e-45


def assert_close(name, inputs, floor, **options):
    """Within 5 units in the last place, or `floor`."""
    model = single_op(name, [given(x) for x in inputs], f32(), **options)
    wanted, actual = (nnkiln.compile(model, backend=b, strict=True).run(*inputs)[0] for b in ("reference", "cpu"))
    np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), 5 * 2.0**-23, floor)


@pytest.mark.parametrize(
    ("name", "floor"),
    [
        ("EXP", SUBNORMAL_STEP),
        ("LOG", 0),
        ("RSQRT", 0),
        ("TANH", SUBNORMAL_STEP),
        ("ELU", SUBNORMAL_STEP),
        ("LOGISTIC", 1e-38),  # subnormal results may be zero
        ("SIN", 1e-9),  # an angle is reduced to 2^-34 of a turn
        ("COS", 1e-9),
    ],
)
def test_one_operand(name, floor):
    assert_close(name, [VALUES], floor)


@pytest.mark.parametrize("name", ["SIN", "COS"])
def test_angles_near_whole_quarter_turns_on_either_side_of_the_quick_reduction(name):
    assert_close(name, [(np.arange(1, 20_000) * (np.pi / 2)).astype(np.float32)], 1e-9)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate):
    assert_close("GELU", [VALUES], 2e-6, approximate=approximate)  # 1 + erf cancels for negative inputs


@pytest.mark.parametrize("name", ["POW", "ATAN2"])
def test_two_operands(name):
    assert_close(
        name,
        [np.r_[VALUES, abs(USUAL), abs(VALUES)], np.r_[VALUES[::-1], USUAL[::-1], USUAL / 99, USUAL / 9]],
        SUBNORMAL_STEP,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("TANH", {}), ("LOGISTIC", {}), ("GELU", {"approximate": False}), ("GELU", {"approximate": True})],
)
def test_saturation_is_exact(name, options):
    check(single_op(name, [given([-1e30, -200.0, 20.0, 1e30])], f32(), **options), atol=0, ulps=0)
