"""What `nnkiln.quantize` takes as samples, and what it says of bad ones."""

import tracemalloc

import numpy as np
import pytest
from support import f32
from support.floats import dense, normal, quietly, signed

import nnkiln
from nnkiln.formats import serialize

MODEL = signed([f32(1, 32)], lambda b, x: dense(b, x, 16))
ROWS = normal(60, 32)


def test_every_form_of_the_same_samples_gives_the_same_file(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    forms = (
        ROWS,
        (row[None] for row in ROWS),
        [{"x0": row[None]} for row in ROWS],
        {"serve": ROWS},
        tmp_path / "rows.npy",
    )
    assert len({serialize(quietly(MODEL, form)) for form in forms}) == 1


def with_one(value):
    rows = ROWS.copy()
    rows[7, 3] = value
    return rows


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (None, {}, "int8 needs samples"),
        ([], {}, "0 sample.* far too few"),
        (ROWS[:3], {}, "3 sample.* far too few"),
        (ROWS[[0] * 9], {}, "all 9 samples are the same"),
        (np.ones((9, 32), np.float32) * ROWS[:9, :1], {}, "each sample is constant"),
        (with_one(np.nan), {}, "sample 7 is not finite"),
        (with_one(np.inf), {}, "sample 7 is not finite"),
        (normal(9, 2, 2, 2), {}, "sample 0: .*input_0"),
        (5, {}, "must yield the model's inputs"),
        (ROWS, {"scheme": "int3"}, "no scheme 'int3'"),
        (ROWS, {"io": "int16"}, "go with the scheme int16x8"),
        (ROWS, {"max_error": 0}, "must be a positive number"),
        (ROWS, {"report": "report.txt"}, r"\.html or \.json"),
        (ROWS, {"signature": "other"}, "no signature 'other'"),
        (None, {"scheme": "int4", "max_error": 0.1}, "needs samples to measure"),
    ],
)
def test_a_refusal(samples, options, message):
    with pytest.raises(nnkiln.InputError, match=message):
        nnkiln.quantize(MODEL, samples, **options)


def test_few_samples_get_a_warning():
    with pytest.warns(nnkiln.QuantizationWarning, match="8 samples are few"):
        nnkiln.quantize(MODEL, ROWS[:8])


def test_held_back_samples_do_not_calibrate():
    louder = ROWS.copy()
    louder[2::5] *= 100
    assert serialize(quietly(MODEL, louder)) == serialize(quietly(MODEL, ROWS))


def test_progress_is_told():
    told = []
    quietly(MODEL, ROWS, progress=lambda *step: told.append(step))
    assert [step for step in told if step[0] == "calibrating"] == [("calibrating", done, 48) for done in range(49)]


def test_memory_does_not_grow_with_the_samples():
    model = signed([f32(64, 256)], lambda b, x: dense(b, x, 16))

    def peak(count):
        tracemalloc.start()
        try:
            quietly(model, (normal(64, 256, seed=seed) for seed in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    quietly(model, [normal(64, 256, seed=seed) for seed in range(5)])  # for the imports
    assert peak(300) < peak(100) + 1_000_000  # the samples between them have 13 MB
