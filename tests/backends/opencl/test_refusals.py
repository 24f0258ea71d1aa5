"""What the user is told when OpenCL cannot be used."""

import sys
from dataclasses import replace

import pytest
from support import f32, opencl, single_op
from support.processes import run_python

import nnkiln
from nnkiln.backends.opencl import dialect, driver

NEGATE = single_op("NEG", [f32(3)], f32())


def test_half_precision_needs_the_extension(monkeypatch):
    opencl.pretend(monkeypatch, opencl.without("cl_khr_fp16"))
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


def test_pocl_builds_for_a_cpu_that_it_does_not_know(tmp_path):
    if not (driver.is_pocl_wheel(0) and "x86_64" in driver.device_handles()[0].version):
        pytest.skip("this is for the driver of pyopencl[pocl] on x86-64")
    script = f"""
        import ctypes, os, numpy, nnkiln
        from nnkiln.backends.opencl import driver, pocl_wheel
        from support import f32, single_op
        os.environ["POCL_CACHE_DIR"] = {str(tmp_path)!r}
        handle = driver.device_handles()[0]
        field = ctypes.c_char_p.from_address(handle.int_ptr + pocl_wheel._CPU_NAME_OFFSET)
        assert handle.version.endswith("-gnu-" + field.value.decode())
        unknown = ctypes.create_string_buffer(b"generic")
        field.value, pocl_wheel._UNKNOWN_CPU = ctypes.addressof(unknown), handle.version
        print(*nnkiln.compile(single_op("NEG", [f32(3)], f32()), "opencl").run(numpy.float32([1, 2, 3]))[0])
    """
    assert run_python(script).split() == ["-1.0", "-2.0", "-3.0"]


def test_a_failed_build_gives_the_drivers_words(monkeypatch):
    monkeypatch.setattr(dialect.OpenClC, "preamble", lambda self: "#error a bug in the driver")
    with pytest.raises(nnkiln.BackendError, match=r'(?s)could not build.*backend="cpu".*a bug in the driver'):
        nnkiln.compile(NEGATE, "opencl")


@pytest.mark.parametrize("limit", ["memory_bytes", "buffer_bytes"])
def test_too_little_memory(limit, monkeypatch):
    opencl.pretend(monkeypatch, lambda device: replace(device, **{limit: 70_000}))
    with pytest.raises(nnkiln.BackendError, match=r"too little memory.*70,000.*smaller batch"):
        nnkiln.compile(single_op("NEG", [f32(20_000)], f32()), "opencl")


def test_a_refused_allocation():
    cl = driver.pyopencl()
    with pytest.raises(nnkiln.BackendError, match="too little memory to try"), driver.reporting("try"):
        cl.Buffer(driver.context(0), cl.mem_flags.READ_WRITE, 0)  # the one invalid size that every driver refuses


@pytest.mark.unix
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
