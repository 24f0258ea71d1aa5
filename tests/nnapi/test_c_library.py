"""What C adds: building, starting up in any host, null pointers, handles and result codes."""

import json
import mmap
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from nnapi.library import NULL, counted, ffi, operand_type
from support.needs import require_c_library_tools

from nnkiln import cli
from nnkiln.embedding import building
from nnkiln.nnapi import OperandCode, OperationCode, ResultCode
from nnkiln.nnapi.c import build
from nnkiln.nnapi.c.header import PREFIX, functions

ROOT = Path(__file__).parents[2]
STRICT = ["-std=gnu11", "-Wall", "-Wextra", "-Werror"]
# All that a host is given: with it, the suite leaves the user's cache alone.
BARE = {"NNKILN_CACHE_MB": "0"}


def execute(*command, **environment):
    return subprocess.run(command, env=BARE | environment, cwd="/", capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def host(nn, tmp_path_factory):
    path = tmp_path_factory.mktemp("host") / "host"
    source = Path(__file__).with_name("host.c")
    subprocess.run(["cc", *STRICT, source, f"-I{nn.path.parent}", "-pthread", "-ldl", "-o", path], check=True)
    return path


@pytest.mark.slow
def test_the_example_runs_on_what_the_command_builds(tmp_path, capsys):
    require_c_library_tools()
    folder = tmp_path / 'a "new" földer'
    with pytest.raises(SystemExit, match="0"):
        cli.main(["nnapi-lib", "-o", str(folder), "--json"])
    assert sorted(json.loads(capsys.readouterr().out).values()) == sorted(map(str, folder.iterdir()))
    link = [f"-I{folder}", f"-L{folder}", "-lneuralnetworks", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", *STRICT, ROOT / "examples/nnapi_dense.c", *link, "-o", tmp_path / "dense"], check=True)
    result = execute(tmp_path / "dense")
    assert (result.stdout, result.stderr) == ("1 2 1 -> 8.5 0\n1 2 4 -> 17.5 2\n", "")


def test_a_missing_compiler_is_explained_and_leaves_nothing(tmp_path, capsys, monkeypatch):
    require_c_library_tools()  # or it would miss Python's headers first
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    with pytest.raises(SystemExit, match="1"):
        cli.main(["nnapi-lib", "-o", str(tmp_path)])
    assert "cannot run the C compiler" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_it_starts_privately_from_racing_threads_whatever_the_environment(nn, host):
    result = execute(host, nn.path, "race", PYTHONHOME="/nowhere")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_100_000_executions_gain_no_memory(nn, host):
    result = execute(host, nn.path, "repeat")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) * mmap.PAGESIZE < 400_000  # half a pointer for each, to allow for the allocator


@pytest.mark.slow
def test_a_failed_start_is_an_error(host, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_FIND_NNKILN", "import a_package_that_is_gone")
    result = execute(host, build.build_library(tmp_path)[0], "once")
    assert result.returncode == ResultCode.OP_FAILED
    assert "a_package_that_is_gone" in result.stderr
    assert "nnkiln nnapi-lib" in result.stderr


@pytest.mark.slow
def test_it_runs_inside_a_python_that_lacks_nnkiln(nn):
    program = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).ANeuralNetworks_getDeviceCount(None))"
    result = execute(sys.executable, "-S", "-c", program, nn.path, NNKILN_LOG="1")
    assert result.returncode == ResultCode.UNEXPECTED_NULL
    assert result.stderr == "nnkiln: ANeuralNetworks_getDeviceCount: UNEXPECTED_NULL: an argument is NULL\n"


@pytest.fixture
def objects(nn):
    """One of each kind, around a model that negates a vector of any length."""
    with ExitStack() as cleanup:
        model, ends = nn.make(cleanup, "Model_create"), (*counted([0]), *counted([1]))
        for _ in range(2):
            nn.ok.Model_addOperand(model, operand_type(OperandCode.TENSOR_FLOAT32, [0]))
        nn.ok.Model_addOperation(model, OperationCode.NEG, *ends)
        nn.ok.Model_identifyInputsAndOutputs(model, *ends)
        nn.ok.Model_finish(model)
        compilation = nn.make(cleanup, "Compilation_create", model)
        nn.ok.Compilation_finish(compilation)
        descriptor = os.memfd_create("nnapi")
        cleanup.callback(os.close, descriptor)
        os.ftruncate(descriptor, 8)
        yield {
            "Model": model,
            "Compilation": compilation,
            "Execution": nn.make(cleanup, "Execution_create", compilation),
            "Burst": nn.make(cleanup, "Burst_create", compilation),
            "Memory": nn.make(cleanup, "Memory_createFromFd", 8, mmap.PROT_READ, descriptor, 0),
            "MemoryDesc": nn.make(cleanup, "MemoryDesc_create"),
            "Event": nn.make(cleanup, "Event_createFromSyncFenceFd", descriptor),
            "Device": nn.devices()["nnkiln-cpu"],
        }


def _argument(type, objects):
    """Something valid enough that the function goes on to look at its other arguments."""
    if type.kind != "pointer":
        return 1
    kind = type.item.cname.removeprefix(PREFIX)
    if kind.removesuffix(" *") in objects:
        return objects.get(kind) or ffi.new(type, objects[kind.removesuffix(" *")])
    return ffi.cast(type, objects["zeros"])


def test_each_null_pointer_is_refused(nn, objects):
    objects["zeros"], tried = ffi.new("char[]", 256), 0
    for function in functions():
        call = getattr(nn._symbols, function.name)
        types = ffi.typeof(call).args
        for position, (type, name) in enumerate(zip(types, function.parameter_names, strict=True)):
            is_optional = name == "type" and "Execution_set" in function.name
            if type.kind == "pointer" and not is_optional:
                arguments = [_argument(other, objects) for other in types]
                arguments[position], tried = NULL, tried + 1
                expected = None if function.returns == "void" else ResultCode.UNEXPECTED_NULL
                assert call(*arguments) == expected, f"{name} of {function.name}"
    assert tried == 127


def test_a_freed_handle_or_one_of_another_kind_is_bad_data(nn, objects):
    model = nn.get("Model_create", "ANeuralNetworksModel*")
    nn.Model_free(model)
    assert nn.Model_finish(model) == ResultCode.BAD_DATA
    assert nn.Model_finish(ffi.cast("void*", objects["Burst"])) == ResultCode.BAD_DATA


def test_a_failed_creation_gives_null(nn):
    with ExitStack() as cleanup:
        compilation = ffi.new("ANeuralNetworksCompilation**", ffi.cast("void*", 1))
        assert nn.Compilation_create(nn.make(cleanup, "Model_create"), compilation) == ResultCode.BAD_STATE
        assert compilation[0] == NULL


def test_shapes_come_with_the_code_of_a_small_buffer(nn, objects):
    execution, x, number = objects["Execution"], np.float32([1, 2, 3]), ffi.new("uint32_t*")
    nn.ok.Execution_setInput(execution, 0, operand_type(OperandCode.TENSOR_FLOAT32, [3]), ffi.from_buffer(x), 12)
    nn.ok.Execution_setOutput(execution, 0, NULL, number, 4)
    assert nn.Execution_compute(execution) == ResultCode.OUTPUT_INSUFFICIENT_SIZE
    for query, expected in ((nn.Execution_getOutputOperandRank, 1), (nn.Execution_getOutputOperandDimensions, 3)):
        assert (query(execution, 0, number), number[0]) == (ResultCode.OUTPUT_INSUFFICIENT_SIZE, expected)
        assert query(execution, 1, number) == ResultCode.BAD_DATA
    duration = ffi.new("uint64_t*")
    assert (nn.Execution_getDuration(execution, 0, duration), duration[0]) == (ResultCode.BAD_STATE, 2**64 - 1)


def test_everything_may_be_freed_while_a_computation_waits(nn, objects):
    x, y, pair = np.float32([1, 2]), np.zeros(2, np.float32), operand_type(OperandCode.TENSOR_FLOAT32, [2])
    fence = os.eventfd(0)
    with ExitStack() as cleanup:
        compilation = nn.make(cleanup, "Compilation_create", objects["Model"])
        nn.ok.Compilation_finish(compilation)
        execution = nn.make(cleanup, "Execution_create", compilation)
        nn.ok.Execution_setInput(execution, 0, pair, ffi.from_buffer(x), 8)
        nn.ok.Execution_setOutput(execution, 0, pair, ffi.from_buffer(y), 8)
        dependency = nn.make(cleanup, "Event_createFromSyncFenceFd", fence)
        event = nn.get("Execution_startComputeWithDependencies", "ANeuralNetworksEvent*", execution, [dependency], 1, 0)
    assert not y.any()
    os.eventfd_write(fence, 1)
    os.close(fence)
    nn.Event_free(event)
    assert y.tolist() == [-1, -2]


def test_what_only_android_has_is_refused(nn, objects):
    name, anything = b"com.example.extension", ffi.new("char[]", 8)
    assert nn.get("Device_getExtensionSupport", "bool", objects["Device"], name) is False
    assert nn.Model_getExtensionOperandType(objects["Model"], name, 0, [0]) == ResultCode.BAD_DATA
    assert nn.Execution_addExtensionAttribute(objects["Execution"], name, 0, anything, 8) == ResultCode.BAD_DATA
    assert nn.Memory_createFromAHardwareBuffer(ffi.cast("void*", anything), [NULL]) == ResultCode.BAD_DATA


def test_devices_and_limits(nn):
    assert list(nn.devices())[:2] == ["nnkiln-cpu", "nnapi-reference"]
    assert nn.getDevice(len(nn.devices()), [NULL]) == ResultCode.BAD_DATA
    assert (
        nn.get("Device_getFeatureLevel", "int64_t", nn.devices()["nnkiln-cpu"])
        == nn.getRuntimeFeatureLevel()
        == 1000008
    )
    assert (nn.getDefaultLoopTimeout(), nn.getMaximumLoopTimeout()) == (2 * 10**9, 15 * 10**9)
