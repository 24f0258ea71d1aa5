"""Choosing a device, placing operators, and what the user is told when OpenCL cannot be used."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_matches, const, corpus, f32, i32, model_of, opencl, random_inputs, single_op
from support.flow import graph, ints
from support.layers import fully_connected
from support.processes import run_python

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, devices, dialect, driver, obstacles
from nnkiln.backends.opencl.devices import choose_device
from nnkiln.backends.opencl.obstacles import MOST_SERIAL_STATEMENTS
from nnkiln.cli import main

NEGATE = single_op("NEG", [f32(3)], f32())


def without(extension):
    return lambda device: replace(device, extensions=tuple(name for name in device.extensions if name != extension))


def assert_agrees_with_the_reference(network, model):
    inputs = random_inputs(model, np.random.default_rng(0))
    for ours, theirs in zip(network.run(*inputs), nnkiln.compile(model, "reference").run(*inputs), strict=True):
        assert_matches(ours, theirs)


def test_a_device_goes_by_number_name_or_kind():
    first = devices()[0]
    assert {choose_device(wanted) for wanted in (None, 0, "0", first.name.upper(), first.kind)} == {first}
    for wanted in (len(devices()), "no such card", -1):
        with pytest.raises(nnkiln.InputError, match=r"no OpenCL device .*\n  0: "):
            nnkiln.compile(NEGATE, "opencl", device=wanted)


def test_gpus_come_first_and_broken_platforms_are_passed_over(monkeypatch):
    cl = driver.pyopencl()

    def platform(kind, units):
        handle = SimpleNamespace(type=kind, max_compute_units=units, available=True, compiler_available=True)
        return SimpleNamespace(get_devices=lambda: [handle])

    def fail():
        raise cl.Error("no hardware")

    kinds = cl.device_type
    platforms = [
        platform(kinds.CPU, 64),
        SimpleNamespace(get_devices=fail),
        platform(kinds.GPU, 8),
        platform(kinds.GPU, 20),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert [handle.max_compute_units for handle in driver.device_handles.__wrapped__()] == [20, 8, 64]


@pytest.mark.parametrize("options", [{"device": 0}, {"precision": "float16"}])
def test_other_back_ends_refuse_the_options(options):
    with pytest.raises(nnkiln.InputError, match="for the opencl back end"):
        nnkiln.compile(NEGATE, **options)


def test_inspect_lists_the_devices(capsys):
    def printed(*words, status=0):
        with pytest.raises(SystemExit, match=str(status)):
            main(["inspect", *words])
        return capsys.readouterr().out

    assert devices()[0].name in printed("--devices")
    assert [entry["name"] for entry in json.loads(printed("--devices", "--json"))["devices"]] == [
        d.name for d in devices()
    ]
    assert printed(status=2) == printed("model.tflite", "--devices", status=2) == ""


def test_a_long_serial_operator_goes_to_the_cpu(monkeypatch, tmp_path):
    def build(b, x):
        values, _ = b.apply_many("TOPK_V2", [b.apply("ABS", x), ints(b, 3)], [f32(), i32()])
        return b.apply("NEG", values)

    monkeypatch.setattr(obstacles, "MOST_SERIAL_STATEMENTS", 1000)
    monkeypatch.setenv("NNKILN_CACHE_MB", "100")
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    model = model_of(graph([f32(500)], build))
    for _ in ("cold", "warm"):
        with pytest.warns(nnkiln.FallbackWarning, match=r"on the cpu back end instead of opencl:\s+TOPK_V2"):
            network = nnkiln.compile(model, "opencl")
        assert [place.backend for place in network.placement] == ["opencl", "cpu", "opencl"]
        assert_agrees_with_the_reference(network, model)
    with pytest.raises(nnkiln.UnsupportedError, match=r"TOPK_V2.*in parallel\n.*on the cpu back end"):
        nnkiln.compile(model, "opencl", strict=True)


def test_without_doubles_only_what_needs_them_goes_to_the_cpu(monkeypatch):
    opencl.pretend(monkeypatch, without("cl_khr_fp64"))
    sources, build = [], driver.build
    monkeypatch.setattr(
        driver, "build", lambda index, code, options: sources.append(code) or build(index, code, options)
    )
    layer = fully_connected("int8 per channel", (3, 32), (9, 32))
    assert_agrees_with_the_reference(nnkiln.compile(layer, "opencl", strict=True), layer)
    assert "double" not in sources[0]
    power = single_op("POW", [f32(5, span=(0.1, 3)), const(1.7)], f32())
    with pytest.warns(nnkiln.FallbackWarning, match="float64"):
        assert_agrees_with_the_reference(nnkiln.compile(power, "opencl"), power)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
@pytest.mark.parametrize("name", corpus.cases(name for name, entry in corpus.MANIFEST.items() if entry["bench"]))
def test_benchmark_models_stay_on_a_device_without_doubles(name, monkeypatch):
    opencl.pretend(monkeypatch, without("cl_khr_fp64"))
    monkeypatch.setattr(obstacles, "MOST_SERIAL_STATEMENTS", MOST_SERIAL_STATEMENTS)
    for step in ("compile", "load"):  # placing needs no code
        monkeypatch.setattr(OpenClBackend, step, lambda self, given: None)
    moved = {place.op for place in nnkiln.compile(corpus.path(name), "opencl").placement if place.backend != "opencl"}
    assert moved <= {"CUSTOM:TFLite_Detection_PostProcess"}


def test_half_precision_needs_the_extension(monkeypatch):
    opencl.pretend(monkeypatch, without("cl_khr_fp16"))
    with pytest.raises(nnkiln.BackendError, match=r"cl_khr_fp16.*use float32"):
        nnkiln.compile(NEGATE, "opencl", precision="float16")


def test_without_pyopencl(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(nnkiln.BackendError, match=r"pip install 'nnkiln\[opencl\]'"):
        nnkiln.compile(NEGATE, "opencl")


_REFUSED = """
    import nnkiln, pyopencl
    from support import f32, single_op
    def no_driver():
        raise pyopencl.LogicError("PLATFORM_NOT_FOUND_KHR")
    pyopencl.get_platforms = {}
    try:
        nnkiln.compile(single_op("NEG", [f32(3)], f32()), "opencl")
    except nnkiln.BackendError as error:
        print(error)
"""


@pytest.mark.parametrize(("stand_in", "cause"), [("no_driver", "no OpenCL driver"), ("list", "no usable device")])
def test_without_a_driver_or_a_device(stand_in, cause):
    message = run_python(_REFUSED.format(stand_in))
    assert cause in message
    assert "pyopencl[pocl]" in message


def test_pocl_without_a_linker_is_refused_before_it_aborts(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "is_pocl_wheel", lambda index: True)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(nnkiln.BackendError, match="Install binutils"):
        nnkiln.compile(NEGATE, "opencl")


def test_a_failed_build_gives_the_drivers_words(monkeypatch):
    monkeypatch.setattr(dialect.OpenClC, "preamble", lambda self: "#error a bug in the driver")
    with pytest.raises(nnkiln.BackendError, match=r'(?s)could not build.*backend="cpu".*a bug in the driver'):
        nnkiln.compile(NEGATE, "opencl")


@pytest.mark.parametrize("limit", ["memory_bytes", "buffer_bytes"])
def test_too_little_memory(limit, monkeypatch):
    opencl.pretend(monkeypatch, lambda device: replace(device, **{limit: 100_000}))
    with pytest.raises(nnkiln.BackendError, match=r"too little memory.*100,000.*smaller batch"):
        nnkiln.compile(single_op("NEG", [f32(20_000)], f32()), "opencl")


def test_a_refused_allocation():
    cl = driver.pyopencl()
    with pytest.raises(nnkiln.BackendError, match="too little memory to try"), driver.reporting("try"):
        cl.Buffer(driver.context(0), cl.mem_flags.READ_WRITE, 0)  # the one invalid size that every driver refuses


@pytest.mark.slow
def test_a_forked_child_is_told_to_spawn():
    script = """
        import os, numpy, nnkiln
        from support import f32, single_op
        model, x = single_op("NEG", [f32(1)], f32()), numpy.ones(1, numpy.float32)
        network = nnkiln.compile(model, "opencl")
        if os.fork() == 0:
            for use in (lambda: network.run(x), lambda: nnkiln.compile(model, "opencl")):
                try:
                    use()
                except nnkiln.BackendError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(network.run(x)[0])
    """
    assert run_python(script).split() == ["True", "True", "[-1.]"]
