"""A fitted rescale stands for gemmlowp's only if it agrees at every sum, so each is tried at all its steps."""

import numpy as np
import pytest
from support import check, single_op
from support.layers import conv, depthwise, layer, window

import nnkiln
from nnkiln.backends.cpu.isa.choice import runnable_isas
from nnkiln.backends.cpu.kernels import epilogue
from nnkiln.codegen.llvm.fitted_rescale import fit_rescale
from nnkiln.ops.numerics.rescale import Rescale


def as_the_code_does(fitted, sums):
    """A product of two float32 is exact in float64. Adding a whole number after rounding it is one rounding too."""
    is_signed = len(fitted.rows) == 3
    bits = (np.abs(sums) + fitted.rows[2] if is_signed else sums + fitted.starts).astype(np.int32)
    slope, addend = fitted.rows[:2].view(np.float32).astype(np.float64)
    rounded = (np.rint(bits.view(np.float32) * slope) + addend).astype(np.float32)
    results = rounded.view(np.int32).astype(np.int64) - np.float32(3 << 22).view(np.int32)
    return results * np.sign(sums) if is_signed else results


def agrees(factors, least, greatest, clamp):
    """None if there is no fit."""
    rescale, order = Rescale.of(factors), np.arange(len(least))
    fitted = fit_rescale(rescale, np.array(least), np.array(greatest), clamp, order)
    if fitted is None:
        return None
    steps = (np.arange(clamp[0] - 1, clamp[1] + 1)[:, None] + 0.5) / np.maximum(rescale.factors, 1e-12) + 0 * order
    near = (steps.astype(np.int64) + np.arange(-3, 4)[:, None, None]).reshape(-1, order.size)
    sums = np.clip(np.vstack([near, np.linspace(least, greatest, 50).astype(np.int64)]), least, greatest)
    return np.array_equal(np.clip(as_the_code_does(fitted, sums), *clamp), np.clip(rescale.apply(sums), *clamp))


@pytest.mark.parametrize("clamp", [(0, 255), (0, 1), (7, 93), (-128, 127), (-250, 5), (-9, -2)])
def test_every_fit_is_exact(clamp):
    rng, verdicts = np.random.default_rng(clamp[1] + 9), []
    for _ in range(300):
        factor = 2.0 ** -rng.uniform(0, rng.choice([10, 10, 34]))
        middle, reach = (int(rng.normal() * 10 ** rng.uniform(0, 3) / max(factor, 2e-6)) for _ in range(2))
        verdicts.append(agrees([factor], [middle - abs(reach)], [middle + abs(reach)], clamp))
    assert False not in verdicts and verdicts.count(True) > 250


@pytest.mark.parametrize("clamp", [(0, 255), (-128, 127)])
def test_factors_that_make_ties(clamp):
    factors = [odd / 2**power for odd in (1, 3, 5, 255) for power in range(14)] + [1 / 3, 1 / 255, 0.1, 0, 1e-30]
    verdicts = [agrees([factor], [-(1 << 21)], [1 << 21], clamp) for factor in factors]
    assert False not in verdicts and True in verdicts


@pytest.mark.parametrize("clamp", [(0, 255), (-128, 127)])
def test_a_layer_with_dead_channels_fits(clamp):
    factors = np.append(1 / np.random.default_rng(0).uniform(2, 300, 200), [1e-9, 1e-9, 0])
    biases = np.append(np.arange(200) * 100, [1 << 30, -(1 << 30), 5])
    assert agrees(factors, biases - 200_000, biases + 200_000, clamp)


def test_sums_that_overflow_have_no_fit():
    assert agrees([0.01], [0], [1 << 31], (0, 255)) is None


@pytest.fixture(params=[name for name in runnable_isas() if name.startswith(("avx2", "avx512vnni", "amx"))])
def fits(request, monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", request.param)
    found = []
    monkeypatch.setattr(epilogue, "fit_rescale", lambda *args: found.append(fit_rescale(*args)) or found[-1])
    return found


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
def test_the_code_at_every_sum(activation, fits):
    """Weights of 1, 127 and 127 make each sum over a wide range, most of them far beyond the clamps."""
    x, w, bias, y = layer("int8 per channel", (1, 255, 256, 3), (19, 1, 1, 3), gain=6)
    w = w.with_value(np.broadcast_to(np.array([1, 127, 127], np.int8), w.shape))
    model = single_op("CONV_2D", [x, w, bias], y, **window(activation=activation))
    high, low = np.meshgrid(np.arange(-255, 255, 2), np.arange(256), indexing="ij")
    pixels = np.stack([low % 127 - 64, high // 2, high // 2 + low // 127 % 2], -1)[None].astype(np.int8)
    results = [nnkiln.compile(model, backend=name, threads=1).run(pixels) for name in ("cpu", "reference")]
    assert fits and None not in fits and len(np.unique(results[1])) > 100
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("scheme", ["int8 per channel", "uint8"])
@pytest.mark.parametrize("activation", ["NONE", "RELU6"])
def test_layers(scheme, activation, fits):
    check(conv(scheme, (1, 9, 11, 64), (40, 1, 1, 64), window(activation=activation)))
    check(depthwise(scheme, (2, 9, 11, 21), (1, 3, 3, 21), window(activation=activation)))
    assert any(fits)
