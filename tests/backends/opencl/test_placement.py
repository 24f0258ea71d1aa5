"""What a device leaves to the CPU back end."""

from unittest import mock

import numpy as np
import pytest
from support import assert_matches, boolean, const, corpus, f32, i32, i64, model_of, opencl, random_inputs, single_op
from support.flow import assign, floats, graph, ints, read
from support.layers import fully_connected

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, obstacles
from nnkiln.backends.opencl.obstacles import MOST_SERIAL_STATEMENTS


def assert_agrees_with_the_reference(network, model):
    inputs = random_inputs(model, np.random.default_rng(0))
    for ours, theirs in zip(network.run(*inputs), nnkiln.compile(model, "reference").run(*inputs), strict=True):
        assert_matches(ours, theirs)


def test_a_long_serial_operator_goes_to_the_cpu(monkeypatch, disk_cache):
    def build(b, x):
        values, _ = b.apply_many("TOPK_V2", [b.apply("ABS", x), ints(b, 3)], [f32(), i32()])
        return b.apply("NEG", values)

    monkeypatch.setattr(obstacles, "MOST_SERIAL_STATEMENTS", 1000)
    model = model_of(graph([f32(500)], build))
    for _ in ("cold", "warm"):
        with pytest.warns(nnkiln.FallbackWarning, match=r"on the cpu back end instead of opencl:\s+TOPK_V2"):
            network = nnkiln.compile(model, "opencl")
        assert [place.backend for place in network.placement] == ["opencl", "cpu", "opencl"]
        assert_agrees_with_the_reference(network, model)
    with pytest.raises(nnkiln.UnsupportedError, match=r"TOPK_V2.*in parallel\n.*on the cpu back end"):
        nnkiln.compile(model, "opencl", strict=True)


def power(b, x):
    return b.apply("POW", b.apply("ABS", x), floats(b, 1.7))


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
def test_parallel_branches_share_one_trip_to_the_cpu(monkeypatch, built):
    opencl.pretend(monkeypatch, opencl.without("cl_khr_fp64"))
    model = model_of(graph([f32(5)] * 3, lambda b, *inputs: [b.apply("NEG", power(b, x)) for x in inputs]))
    network = nnkiln.compile(model, "opencl")
    assert [place.backend for place in network.placement] == ["opencl", "cpu", "opencl"] * 3
    assert len(built) == 2
    assert_agrees_with_the_reference(network, model)


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
def test_a_variable_is_read_after_it_is_assigned_although_that_takes_a_trip(monkeypatch, built):
    def build(b, x, y):
        assign(b, "v", power(b, x))
        return power(b, y), read(b, "v", f32(5))

    opencl.pretend(monkeypatch, opencl.without("cl_khr_fp64"))
    model = model_of(graph([f32(5)] * 2, build))
    assert_agrees_with_the_reference(nnkiln.compile(model, "opencl"), model)
    assert len(built) == 2


def test_without_doubles_only_what_needs_them_goes_to_the_cpu(monkeypatch, built):
    opencl.pretend(monkeypatch, opencl.without("cl_khr_fp64"))
    layer = fully_connected("int8 per channel", (3, 32), (9, 32))
    assert_agrees_with_the_reference(nnkiln.compile(layer, "opencl", strict=True), layer)
    assert "double" not in built[0]
    model = single_op("POW", [f32(5, span=(0.1, 3)), const(1.7)], f32())
    with pytest.warns(nnkiln.FallbackWarning, match="float64"):
        assert_agrees_with_the_reference(nnkiln.compile(model, "opencl"), model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
@pytest.mark.parametrize("name", corpus.cases(name for name, entry in corpus.MANIFEST.items() if entry["bench"]))
def test_benchmark_models_stay_on_a_device_without_doubles(name, monkeypatch):
    opencl.pretend(monkeypatch, opencl.without("cl_khr_fp64"))
    monkeypatch.setattr(obstacles, "MOST_SERIAL_STATEMENTS", MOST_SERIAL_STATEMENTS)
    for step in ("compile", "load"):  # placing needs no code
        monkeypatch.setattr(OpenClBackend, step, lambda self, given: mock.Mock(backend_name="opencl"))
    moved = {place.op for place in nnkiln.compile(corpus.path(name), "opencl").placement if place.backend != "opencl"}
    assert moved <= {"CUSTOM:TFLite_Detection_PostProcess"}


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
def test_a_stage_that_ends_in_a_count_may_take_a_trip_to_the_cpu(monkeypatch):
    def build(b, x):
        return b.apply("WHERE", b.apply("GREATER", power(b, x), floats(b, 0.5), like=boolean()), like=i64())

    opencl.pretend(monkeypatch, opencl.without("cl_khr_fp64"))
    model = model_of(graph([f32(40)], build))
    network = nnkiln.compile(model, "opencl")
    assert_agrees_with_the_reference(network, model)
    assert [place.backend for place in network.placement] == ["opencl", "cpu", "opencl", "opencl"]
