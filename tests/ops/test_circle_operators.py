"""Circle's normalisations, rotary positions and attention, against their formulas."""

import numpy as np
import pytest
from support import (
    check,
    check_fails,
    check_refused,
    const,
    corpus,
    f32,
    given,
    i8,
    i16,
    i32,
    i64,
    single_op,
    u8,
    variable,
    weights,
)

import nnkiln


def instance_norm(x, gamma, beta, epsilon=1e-3):
    axes, x = (1, 2) if x.ndim == 4 else 2, x.astype(np.float64)
    gamma, beta = (gamma, beta) if x.ndim == 4 else (gamma[:, None], beta[:, None])
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon) * gamma + beta


def rms_norm(x, gamma, beta=0, epsilon=1e-3):
    return x / np.sqrt(np.mean(np.square(x, dtype=np.float64), -1, keepdims=True) + epsilon) * gamma + beta


@pytest.mark.parametrize(
    ("shape", "gammas", "betas"),
    [((2, 3, 5, 19), 19, 19), ((1, 4, 1, 3), 1, 3), ((2, 3, 21), 3, 1), ((1, 1, 1, 1), 1, 1)],
)
def test_instance_norm(shape, gammas, betas):
    model = single_op("INSTANCE_NORM", [f32(*shape), f32(gammas), f32(betas)], f32(), epsilon=1e-3)
    check(model, expected=instance_norm, format="circle")


def test_instance_norm_of_a_large_image_far_from_zero():
    inputs = [f32(1, 200, 200, 2, span=(9, 13)), f32(2), f32(2)]
    model = single_op("INSTANCE_NORM", inputs, f32(), epsilon=1e-3, fused_activation_function="RELU")
    check(model, expected=lambda *arrays: np.maximum(instance_norm(*arrays), 0), format="circle")


@pytest.mark.parametrize(("shape", "sizes"), [((2, 3, 37), [37]), ((1, 2, 3, 8), [1]), ((5,), [5]), ((3, 4), [4, 4])])
def test_rms_norm(shape, sizes):
    model = single_op("RMS_NORM", [f32(*shape), *map(f32, sizes)], f32(), epsilon=1e-3)
    check(model, expected=rms_norm, format="circle")


@pytest.mark.parametrize(("name", "formula"), [("INSTANCE_NORM", instance_norm), ("RMS_NORM", rms_norm)])
@pytest.mark.parametrize(("make", "step", "zero_point"), [(u8, 0.02, 131), (i8, 0.02, -3), (i16, 1e-4, 0)])
def test_quantised_normalisation(name, formula, make, step, zero_point):
    x, output = make(2, 3, 4, 5, scale=step, zero_point=zero_point), make(scale=1.3 * step, zero_point=zero_point)
    gamma = weights(u8(5, scale=[0.01, 0.02, 0.005, 0.01, 0.007], zero_point=[0, 128, 3, 200, 90]))
    beta = weights(i16(5, scale=3e-5))

    def real(tensor, stored):
        return (stored - tensor.quantization.zero_points) * tensor.quantization.scales.astype(np.float64)

    def expected(stored):
        y = formula(real(x, stored), real(gamma, gamma.value), real(beta, beta.value), float(np.float32(1e-3)))
        return np.clip(np.round(y / output.scale) + zero_point, *output.dtype.limits)

    check(single_op(name, [x, gamma, beta], output, epsilon=1e-3), expected=expected, format="circle")


def rope(x, sines, cosines):
    first, second = np.split(x, 2, axis=-1)
    return x * cosines + np.concatenate([-second, first], axis=-1) * sines


def interleaved_rope(x, sines, cosines):
    return x * cosines + np.stack([-x[..., 1::2], x[..., ::2]], axis=-1).reshape(x.shape) * sines


@pytest.mark.parametrize(("mode", "formula"), [("GPT_NEOX", rope), ("GPT_J", interleaved_rope)])
@pytest.mark.parametrize(
    ("shape", "table"), [((1, 3, 1, 20), (1, 1, 1, 20)), ((2, 3, 4, 6), (1, 1, 4, 6)), ((3, 2), (2,))]
)
def test_rope(mode, formula, shape, table):
    check(
        single_op("ROPE", [f32(*shape), f32(*table), f32(*table)], f32(), mode=mode), expected=formula, format="circle"
    )


HEADS, DEPTH, POSITIONS = 3, 4, 6


def attention(position=None, cache=lambda tensor: tensor, tokens=1, mask=None):
    width = HEADS * DEPTH
    inputs = [
        f32(1, tokens, width),
        *[f32(width, width, span=(-0.5, 0.5))] * 4,
        *[f32(1, 1, DEPTH, span=(-1, 1))] * 2,
        mask or f32(1, 1, 1, POSITIONS),
        *[cache(f32(1, POSITIONS, HEADS, DEPTH))] * 2,
        position or i64(1, span=(0, POSITIONS - 1)),
    ]
    return single_op("ATTENTION", inputs, f32())


def attend(x, wq, wk, wv, wo, cosines, sines, mask, keys, values, position):
    """Writes to `keys` and `values`."""
    query, key, value = ((x @ w.T).reshape(HEADS, DEPTH) for w in (wq, wk, wv))
    keys[0, position[0]], values[0, position[0]] = rope(key, sines[0], cosines[0]), value
    heads = []
    for head, turned in enumerate(rope(query, sines[0], cosines[0])):
        shares = np.exp(keys[0, : mask.size, head] @ turned / np.sqrt(DEPTH) + mask.ravel())
        heads.append(shares / shares.sum() @ values[0, : mask.size, head])
    return np.concatenate(heads).reshape(x.shape) @ wo.T


@pytest.mark.parametrize("mask", [None, given(np.float32([[0, 0, 0, -np.inf]]))])
def test_attention_over_given_caches(mask):
    model = attention(i32(1, span=(0, 2)), mask=mask)
    check(model, expected=lambda *arrays: attend(*map(np.copy, arrays)), format="circle", runs=2)


def test_attention_fills_variable_caches():
    caches = np.zeros((2, 1, POSITIONS, HEADS, DEPTH))
    check(attention(cache=variable), expected=lambda *a: attend(*a[:-1], *caches, a[-1]), format="circle", runs=5)


@pytest.mark.parametrize("position", [-1, POSITIONS, 2**32])
def test_attention_outside_its_cache_fails(position):
    check_fails(attention(given(np.int64([position]))), match="out of range", format="circle")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (single_op("INSTANCE_NORM", [f32(2, 3), f32(3), f32(3)], f32()), "rank 3 or 4"),
        (single_op("INSTANCE_NORM", [f32(1, 2, 3), f32(3), f32(2)], f32()), "each of 2 channel"),
        (single_op("RMS_NORM", [f32(), f32(1)], f32()), "axis"),
        (single_op("RMS_NORM", [f32(3), f32(3)], f32(), epsilon=-1.0), "epsilon"),
        (single_op("RMS_NORM", [f32(3), i8(3, scale=1)], f32()), "must be float32"),
        (single_op("RMS_NORM", [i8(3, scale=1), i8(3)], i8(scale=1), epsilon=1.0), "finite scale"),
        (single_op("ROPE", [f32(2, 3), f32(3), f32(3)], f32()), "pairs"),
        (single_op("ROPE", [f32(2, 4), f32(3, 4), f32(4)], f32()), "broadcast"),
        (attention(tokens=2), "one token"),
        (attention(mask=f32(2, POSITIONS)), "must have the shape"),
        (attention(const([0.0])), "must be int64"),
        *((single_op(name, [f32(1)], f32()), f"{name}.*a guess") for name in ("BCQ_GATHER", "BCQ_FULLY_CONNECTED")),
        (single_op("RUN_MODEL", [f32(1)], f32()), "RUN_MODEL.*NPU"),
    ],
)
def test_refusals(model, message):
    check_refused(model, message, format="circle")


@pytest.mark.parametrize("name", corpus.cases(["rms_norm", "instance_norm_net", "llama_block"]))
def test_exported_models(name):
    arrays = np.load(corpus.CIRCLE / f"{name}.npz")
    check(nnkiln.load(corpus.path(name)), [arrays["input_0"]], expected=arrays["output_0"], format="circle")
