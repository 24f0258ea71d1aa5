"""Each means to accuracy, on a case that needs it."""

import json

import numpy as np
import pytest
from support import f32
from support.floats import SAME, dense, error_of, layer, normal, quietly, samples_for, signed, small_cnn, types_of
from support.flow import floats

import nnkiln
from nnkiln.graph import DType
from nnkiln.transform.quantizing import ranges, rounding, study
from nnkiln.transform.quantizing.observations import Observed


def observed(*samples):
    seen, random = Observed(len(samples), may_be_negative=True, is_image=False), np.random.default_rng(0)
    for x in samples:
        seen.add(np.asarray(x, np.float32), random)
    return seen


def test_a_range_follows_the_error_and_not_the_extremes():
    x = normal(2_000_000, 1)
    x[0] = 12
    form = ranges.chosen([ranges.Use(observed(x))], DType.INT8)
    errors = [
        np.mean((ranges.snapped(x, DType.INT8, q) - x) ** 2) for q in (form, ranges.covering(x.min(), 12, DType.INT8))
    ]
    assert errors[0] < 0.8 * errors[1]
    assert ranges.snapped(x, DType.INT8, ranges.chosen([ranges.Use(observed(x), is_output=True)], DType.INT8))[0] > 11.9


def test_a_range_ends_where_its_reader_saturates():
    form = ranges.chosen([ranges.Use(observed(20 * normal(5000, 4)), "LOGISTIC")], DType.INT8)
    assert 8 < 255 * form.scale < 20


def test_equalisation_saves_weak_channels(monkeypatch):
    gains = np.geomspace(1, 1 / 30, 16, dtype=np.float32)

    def build(b, x):
        x = layer(b, "CONV_2D", x, normal(16, 1, 1, 8) * gains[:, None, None, None], "RELU", np.zeros(16), **SAME)
        return layer(b, "DEPTHWISE_CONV_2D", x, normal(1, 3, 3, 16) / gains, depth_multiplier=1, **SAME)

    model = signed([f32(1, 8, 8, 8)], build)
    samples, unseen = samples_for(model), samples_for(model, 10, seed=1)
    equalised = error_of(quietly(model, samples, uniform=True), model, unseen)
    monkeypatch.setattr(study, "equalize", lambda *_: None)
    assert equalised < 0.7 * error_of(quietly(model, samples, uniform=True), model, unseen)


def test_the_bias_makes_up_for_the_weights_rounding():
    model = signed([f32(8, 64)], lambda b, x: dense(b, x, 32))
    samples = [normal(8, 64, seed=seed) / 100 + 3 for seed in range(50)]
    assert error_of(quietly(model, samples, "int4"), model, [(samples[0],)]) < 0.002


@pytest.mark.parametrize("dtype", [DType.INT4, DType.INT8])
def test_compensation_beats_the_nearest_codes(dtype):
    weights, inputs = normal(2, 24, 600), normal(2, 3000, 40) @ normal(40, 600) + normal(2, 3000, 600)
    scales = rounding.scales_for(weights, dtype)
    compensated, nearest = (
        np.linalg.norm(inputs[:, 2000:] @ (weights - codes * scales).swapaxes(1, 2))
        for codes in (
            rounding.compensated(weights, scales, dtype, inputs[:, :2000]),
            rounding.nearest(weights, scales, dtype),
        )
    )
    assert compensated < 0.7 * nearest


def test_a_dead_channel_keeps_its_bias():
    weights = normal(4, 16) * np.float32([[1], [1e-12], [0], [1]])
    model = signed([f32(1, 16)], lambda b, x: layer(b, "FULLY_CONNECTED", x, weights, bias=[0, 5, -5, 0]))
    samples = samples_for(model)
    np.testing.assert_allclose(
        nnkiln.compile(quietly(model, samples), "reference").run(*samples[0])[0][0, 1:3], [5, -5], atol=0.2
    )


def with_an_outlier(b, x):
    """A few elements are hundreds of times the rest, in a tensor that no factor can even out."""
    offset = np.zeros((16, 32), np.float32)
    offset[0, 0] = 300
    x = b.apply("SUB", b.apply("ADD", dense(b, x, 32), floats(b, offset)), floats(b, offset))
    return dense(b, b.apply("TANH", dense(b, x, 32, seed=1)), 8)


def test_layers_around_outliers_get_16_bits_unless_all_must_be_alike(tmp_path):
    model = signed([f32(16, 32)], with_an_outlier)
    samples = samples_for(model)
    mixed, uniform = quietly(model, samples), quietly(model, samples, uniform=True, report=tmp_path / "report.json")
    assert (types_of(mixed, "ADD"), types_of(uniform, "ADD")) == (["int16"], ["int8"])
    assert error_of(mixed, model, samples[:5]) < 0.2 * error_of(uniform, model, samples[:5])
    layers = json.loads((tmp_path / "report.json").read_text())["layers"]
    assert {layer["operator"] for layer in layers[:2]} == {"ADD", "SUB"}
    assert layers[1]["error"] > 5 * layers[2]["error"]


def test_a_greatest_error_raises_only_the_sensitive_layers():
    model = signed([f32(16, 32)], with_an_outlier)
    result = quietly(model, samples_for(model), uniform=True, max_error=0.05)
    assert types_of(result, "ADD") + types_of(result, "SUB") == ["int16"] * 2
    assert types_of(result, "FULLY_CONNECTED") == ["int8"] * 3
    assert error_of(result, model, samples_for(model, 10, seed=1)) < 0.05


@pytest.mark.parametrize(("scheme", "greatest"), [("int8", 1e-3), ("int4", 0.01)])
def test_a_small_greatest_error_is_met(scheme, greatest, tmp_path):
    model = small_cnn()
    quietly(model, samples_for(model), scheme, max_error=greatest, report=tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["error"] <= greatest
    assert {layer["precision"] for layer in report["layers"]} - {scheme, "float32"}


def test_an_error_that_integer_ends_rule_out_is_refused():
    model = signed([f32(1, 16)], lambda b, x: dense(b, x, 16))
    with pytest.raises(nnkiln.InputError, match=r"cannot reach 1e-05.*as its inputs and outputs are int8"):
        nnkiln.quantize(model, samples_for(model), io="int8", max_error=1e-5)


def test_the_extremes_of_a_large_picture_cover_the_rows_that_are_kept():
    x = np.zeros((1, 64, 64, 16), np.float32)
    x[:, 1::2] = normal(32, 64, 16)
    seen = Observed(1, may_be_negative=True, is_image=True)
    seen.add(x, np.random.default_rng(0))
    assert seen.low <= seen.rows.min() < 0 < seen.rows.max() <= seen.high
