"""Numbers that give shapes come as an input, or from data. Each gives the reference's result, or is refused too."""

import numpy as np
import pytest
from support import assert_matches, f32, i32, model_of
from support.flow import floats, graph, ints
from support.guard import guarded

import nnkiln

NUMBERS = (0, 1, 2, 3, 4, 5, 6, 7, 17, 33, -1, -2, -7, 2**31 - 1, 2**31 - 2, -(2**31))
LIKELIHOODS = np.array([4, 8, 8, 8, 6, 6, 4, 2, 2, 2, 4, 2, 1, 1, 1, 1]) / 60


def part(b, numbers, start, *shape):
    taken = b.apply("SLICE", numbers, ints(b, [start]), ints(b, [int(np.prod(shape))]))
    return b.apply("RESHAPE", taken, ints(b, shape))


def picture(b, x):
    return b.apply("EXPAND_DIMS", b.apply("EXPAND_DIMS", x, ints(b, 0)), ints(b, 3))


def each(b, numbers, count, *shape):
    return [part(b, numbers, k * int(np.prod(shape)), *shape) for k in range(count)]


CASES = {
    "PAD": lambda b, x, n: b.apply("PAD", x, part(b, n, 0, 2, 2)),
    "MIRROR_PAD": lambda b, x, n: b.apply("MIRROR_PAD", x, part(b, n, 0, 2, 2), mode="REFLECT"),
    "SLICE": lambda b, x, n: b.apply("SLICE", x, *each(b, n, 2, 2)),
    "STRIDED_SLICE": lambda b, x, n: b.apply("STRIDED_SLICE", x, *each(b, n, 3, 1)),
    "STRIDED_SLICE back": lambda b, x, n: b.apply("STRIDED_SLICE", x, *each(b, n, 2, 2), ints(b, [-1, 2])),
    "RESHAPE": lambda b, x, n: b.apply("RESHAPE", x, b.apply("CONCATENATION", part(b, n, 0, 2), ints(b, [-1]))),
    "TILE": lambda b, x, n: b.apply("TILE", x, part(b, n, 0, 2)),
    "RANGE": lambda b, x, n: b.apply("RANGE", *each(b, n, 3)),
    "TOPK_V2": lambda b, x, n: b.apply_many("TOPK_V2", [x, part(b, n, 0)], [f32(), i32()]),
    "ONE_HOT": lambda b, x, n: b.apply("ONE_HOT", n, part(b, n, 0), floats(b, 1), floats(b, 0), like=f32(), axis=-1),
    "SPLIT_V": lambda b, x, n: b.apply_many(
        "SPLIT_V", [x, b.apply("CONCATENATION", part(b, n, 0, 2), ints(b, [-1])), ints(b, 1)], [f32()] * 3, num_splits=3
    ),
    "RESIZE_BILINEAR": lambda b, x, n: b.apply("RESIZE_BILINEAR", picture(b, x), part(b, n, 0, 2), align_corners=True),
    "SUM": lambda b, x, n: b.apply("SUM", x, part(b, n, 0, 1)),
    "SPACE_TO_BATCH_ND": lambda b, x, n: b.apply(
        "SPACE_TO_BATCH_ND", picture(b, x), part(b, n, 0, 2), ints(b, [[0, 0]] * 2)
    ),
    "a product": lambda b, x, n: b.apply("FILL", b.apply("MUL", *each(b, n, 2, 2)), floats(b, 1), like=f32()),
    "a quotient": lambda b, x, n: b.apply("TILE", x, b.apply("FLOOR_MOD", *each(b, n, 2, 2))),
}


@pytest.mark.parametrize("length", [4, 40], ids=["an input", "data"])
@pytest.mark.parametrize("name", CASES)
def test_any_numbers(name, length, monkeypatch):
    monkeypatch.setattr("nnkiln.ops.registry.MAX_TENSOR_BYTES", 1 << 24)  # a larger result is refused
    model = model_of(graph([f32(6, 12), i32(length)], CASES[name]))
    net, reference, rng = nnkiln.compile(model, threads=1), nnkiln.compile(model, "reference"), np.random.default_rng(0)
    for _ in range(12):
        x = rng.random((rng.choice([6, 6, 1, 17]), 12), np.float32)
        numbers = np.resize(rng.choice(NUMBERS, 4, p=LIKELIHOODS), length).astype(np.int32)
        try:
            expected = reference.run(x, numbers)
        except nnkiln.Error:
            with pytest.raises((nnkiln.InputError, nnkiln.ExecutionError)):
                net.run(x, numbers)
        else:
            for actual, wanted in zip(net.run(guarded(x), numbers), expected, strict=True):
                assert_matches(actual, wanted, what=f"{x.shape} with {numbers[:4]}")


@pytest.mark.parametrize("length", [4, 40], ids=["an input", "data"])
def test_indices_from_the_end_share_a_program(length):
    def last_rows(b, x, numbers):
        return b.apply(
            "NEG", b.apply("STRIDED_SLICE", x, part(b, numbers, 0, 1), *each(b, ints(b, [0, 1]), 2, 1), end_mask=1)
        )

    net, x = nnkiln.compile(model_of(graph([f32(30), i32(length)], last_rows))), np.arange(30, dtype=np.float32)
    for start in range(-40, -1):
        assert net.run(x, np.full(length, start, np.int32))[0].tolist() == (-x[start:]).tolist()
    assert net._engine.code.stages.plans_made == 1 + (length > 4)
