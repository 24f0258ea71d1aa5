"""A depthwise layer of few channels takes several pixels in a register."""

import pytest
from support import check, model_of
from support.flow import graph
from support.layers import depthwise, filtered, image, window

from nnkiln.backends.cpu.kernels import narrow_depthwise
from nnkiln.compiler.schedule import rows


@pytest.fixture
def folds(monkeypatch):
    found, folded = [], narrow_depthwise._folded
    monkeypatch.setattr(narrow_depthwise, "_folded", lambda *args: found.append(folded(*args)) or found[-1])
    return found


@pytest.mark.parametrize(
    ("scheme", "shape", "taps", "options"),
    [
        ("int8 per channel", (2, 5, 12, 4), (3, 3), {"activation": "RELU6"}),
        ("int8 per channel", (1, 7, 10, 3), (5, 5), {"stride": (2, 1)}),
        ("uint8", (1, 6, 16, 2), (2, 3), {"dilation": (2, 2), "padding": "VALID"}),
    ],
)
def test_pixels_side_by_side(scheme, shape, taps, options, isa, folds):
    check(depthwise(scheme, shape, (1, *taps, shape[3]), window(**options)))
    assert folds and all(folds)


@pytest.mark.parametrize("adds", [False, True])
def test_in_a_chain_and_before_a_sum(adds, folds, monkeypatch):
    for name in ("_CACHED", "_WIDE_ROW", "_NARROWEST_ROW"):
        monkeypatch.setattr(rows, name, 0)

    def build(b, x):
        y = filtered(b, filtered(b, x, "int8 per channel", 4, activation="RELU"), "int8 per channel", size=(3, 3))
        return filtered(b, b.apply("ADD", x, y, fused_activation_function="NONE") if adds else y, "int8 per channel", 5)

    check(model_of(graph([image("int8 per channel", 1, 12, 8, 4)], build)))
    assert folds and any(folds) != adds
