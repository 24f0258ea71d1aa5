import numpy as np
import pytest
from support import const, f32, i32, model_of, single_op
from support.flow import counted_loop, floats, graph

import nnkiln

STAGES = ["placement", "kernels", "ir", "assembly"]


@pytest.fixture
def shown(monkeypatch, capsys):
    def shown(level, model, backend="cpu"):
        monkeypatch.setenv("NNKILN_DEBUG", str(level))
        nnkiln.compile(model, backend, threads=1)
        out, err = capsys.readouterr()
        assert out == ""
        return dict(part.split("\n", 1) for part in err.split("==== nnkiln ")[1:])

    return shown


def adding(name="y"):
    return single_op("ADD", [f32(2, 3), const([[1.0], [2.0]])], f32(name=name), fused_activation_function="RELU")


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
@pytest.mark.parametrize("level", range(6))
def test_each_level_adds_a_stage(shown, level, backend):
    assert list(shown(level, adding(), backend)) == STAGES[:level]


def test_what_the_stages_show(shown):
    stages = shown(4, adding())
    assert "on cpu:\n    ADD (operator 0) -> 'y' (float32[2, 3])" in stages["placement"]
    body = "out0[3*i0 + i1] = min(max(in0[3*i0 + i1] + const0[i0], 0.0), 3.4028235e+38)"
    assert f"for i0 < 2, i1 < 3:\n        {body}" in stages["kernels"]
    assert "define i32 @run(" in stages["ir"]
    assert "run_from_python:" in stages["assembly"]


def test_loops_routines_and_reductions_read_as_code(shown):
    def step(b, i, x):
        sums = b.apply("CUMSUM", b.apply("SOFTMAX", x, beta=1.0), b.constant(np.int32(1)))
        return [b.apply("FULLY_CONNECTED", sums, floats(b, np.eye(8)), None)]

    kernels = shown(2, counted_loop([f32(1, 8)], step))["kernels"]
    for part in ("while True:", ": break", "Routine(", "sum(", "max(", "total = filter(", "# 'CUMSUM' (operator 2)"):
        assert part in kernels


def test_a_general_program_is_shown_with_all_its_sizes(shown):
    """Each is 1 or 64 at first. To ask whether one is above 1 would change the program."""
    model = single_op("MEAN", [f32(1, 1, shape_signature=(-1, -1)), const([1])], f32())
    assert (
        "for i0 < s0:\n        out0[i0] = sum(in0[i1 + s1*i0] for i1 < s1) / float32(s1)" in shown(2, model)["kernels"]
    )


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
def test_a_fallback_is_shown_with_its_reason(shown):
    model = model_of(graph([i32(300)], lambda b, x: b.apply("SEGMENT_SUM", x, b.apply("ABS", x))))
    assert "on reference:\n    SEGMENT_SUM (operator 1)" in (placement := shown(1, model)["placement"])
    assert "depends on the elements of" in placement


def test_names_stay_text(shown):
    assert "\x1b" not in "".join(shown(4, adding("\x1b[2J\n==== nnkiln ir")).values())


def test_a_cached_model_is_shown_too(shown, monkeypatch, tmp_path):
    monkeypatch.setenv("NNKILN_CACHE_MB", "10")
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    assert shown(2, adding()) == shown(2, adding()) != {}


def test_a_bad_level_is_explained(shown):
    with pytest.raises(nnkiln.InputError, match=r"NNKILN_DEBUG is 'yes'.* 1 for placement"):
        shown("yes", adding())
