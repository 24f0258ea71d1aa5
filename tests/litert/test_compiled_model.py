"""What only our `CompiledModel` promises, and DLPack. test_members.py compares it with LiteRT's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import boolean, f32, i64, opencl, single_op, weights
from support.flow import accumulator
from support.needs import require

import nnkiln
from nnkiln import nnapi
from nnkiln.backends.cpu.host.executable import CpuExecutable
from nnkiln.backends.opencl import backend
from nnkiln.formats import serialize
from nnkiln.litert import CompiledModel, GpuOptions, HardwareAccelerator, Interpreter, Options, TensorBuffer

NEGATE = serialize(single_op("NEG", [f32(1, 3)], f32()))
X = np.arange(3, dtype=np.float32).reshape(1, 3)


class Foreign:
    """An array of another library, which NumPy knows only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __dlpack__(self, **options):
        return vars(self)["__dlpack__"](**options)


@pytest.fixture
def addresses(monkeypatch):
    """Of the arrays that generated code is called on."""
    seen, call = [], CpuExecutable.__call__
    monkeypatch.setattr(CpuExecutable, "__call__", lambda s, a: seen.append([x.ctypes.data for x in a]) or call(s, a))
    return seen


@pytest.fixture
def torch():
    try:
        import torch
    except ImportError:
        torch = None
    require(torch, "this needs PyTorch")
    return torch


def test_buffers_are_used_in_place_wherever_they_lie(addresses):
    memory, model = np.zeros(9, np.float32), CompiledModel.from_buffer(NEGATE)
    x, y = memory[1:4], memory[5:8]
    buffers = [TensorBuffer.create_from_host_memory(x)], [TensorBuffer.create_from_host_memory(y)]
    for value in (1, 2):
        x[:] = value
        model.run_by_index(0, *buffers)
        assert memory.tolist() == [0, *[value] * 3, 0, *[-value] * 3, 0]
    assert addresses == [[x.ctypes.data, y.ctypes.data]] * 2


def test_one_buffer_may_be_both_input_and_output():
    model = CompiledModel.from_buffer(NEGATE)
    buffers = model.create_input_buffers(0)
    buffers[0].write(X)
    for sign in (-1, 1):
        model.run_by_index(0, buffers, buffers)
        assert_array_equal(np.from_dlpack(buffers[0]), sign * X)


def test_signatures_share_variables():
    model, ones, result = CompiledModel.from_buffer(serialize(accumulator())), np.ones(2, "f"), np.zeros(2, "f")
    model.run_by_name("add", {"x": ones}, {"total": result})
    model.run_by_name("scaled", {"by": 2 * ones}, {"product": result})
    assert result.tolist() == [4, 6]


def test_an_output_whose_shape_depends_on_data_fills_the_start_of_its_buffer():
    model = CompiledModel.from_buffer(serialize(single_op("WHERE", [boolean(3)], i64(1, 1))))
    result = np.full(3, -1)
    model.run_by_index(0, [np.array([True, False, True])], [result])
    assert result.tolist() == [0, 2, -1]
    assert [each["shape"] for each in model.get_output_tensor_details("").values()] == [[2, 1]]
    with pytest.raises(RuntimeError, match=r"cannot hold int64\[3, 1\]"):
        model.run_by_index(0, [np.ones(3, bool)], [result[:2]])


def test_read_only_memory_is_not_written():
    fixed = TensorBuffer.create_from_host_memory(np.frombuffer(bytes(12), np.float32))
    for step in (lambda: fixed.write(X), lambda: CompiledModel.from_buffer(NEGATE).run_by_index(0, [X], [fixed])):
        with pytest.raises(RuntimeError, match="read-only"):
            step()


@pytest.mark.parametrize("enforce_f32", [False, True])
def test_the_gpu(enforce_f32, builds):
    opencl.require()
    model = single_op("FULLY_CONNECTED", [f32(1, 3), weights(f32(8, 3)), None], f32())
    options = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=enforce_f32))
    compiled, result = CompiledModel.from_buffer(serialize(model), options=options), np.zeros((1, 8), np.float32)
    compiled.run_by_index(0, [X], [result])
    assert compiled.is_fully_accelerated()
    assert (compiled._open[0].engine.placement[0].backend, len(builds)) == ("opencl", 1)
    # Half precision has 11 bits.
    assert_allclose(result, nnkiln.compile(model, "reference").run(X)[0], atol=1e-5 if enforce_f32 else 1e-2)


def test_without_a_gpu_the_cpu_serves_only_if_it_is_allowed(monkeypatch):
    def no_device(wanted):
        raise nnkiln.BackendError("there is no OpenCL device")

    monkeypatch.setattr(backend, "choose_device", no_device)
    with pytest.raises(RuntimeError, match="no OpenCL device"):
        CompiledModel.from_buffer(NEGATE, HardwareAccelerator.GPU)
    with pytest.warns(nnkiln.FallbackWarning, match="runs on the CPU"):
        model = CompiledModel.from_buffer(NEGATE, HardwareAccelerator.GPU | HardwareAccelerator.CPU)
    model.run_by_index(0, [X], [result := np.zeros_like(X)])
    assert_array_equal(result, -X)


def test_dlpack_inputs_are_not_copied(addresses):
    assert_array_equal(nnkiln.compile(NEGATE).run(Foreign(X))[0], -X)
    CompiledModel.from_buffer(NEGATE).run_by_index(0, [Foreign(X)], [np.zeros_like(X)])
    assert [x for x, _ in addresses] == [X.ctypes.data] * 2


def test_an_interpreter_takes_dlpack_arrays():
    interpreter = Interpreter(model_content=serialize(accumulator()))
    assert interpreter.get_signature_runner("add")(x=Foreign(np.ones(2, np.float32)))["total"].tolist() == [2, 3]
    interpreter.set_tensor(0, Foreign(np.full(2, 5, np.float32)))
    assert interpreter.get_tensor(0).tolist() == [5, 5]


@pytest.mark.slow
def test_pytorchs_tensors_are_read_and_written_in_place(torch, addresses):
    net, model, over = nnkiln.compile(NEGATE), CompiledModel.from_buffer(NEGATE), TensorBuffer.create_from_host_memory

    def through_nnapi(x, y):
        built = nnapi.Model()
        ends = [built.add_operand(nnapi.OperandCode.TENSOR_FLOAT32, (1, 3)) for _ in range(2)]
        built.add_operation(nnapi.OperationCode.NEG, ends[:1], ends[1:])
        built.identify_inputs_and_outputs(ends[:1], ends[1:])
        built.finish()
        compilation = nnapi.Compilation(built)
        compilation.finish()
        execution = nnapi.Execution(compilation)
        execution.set_input(0, x)
        execution.set_output(0, y)
        execution.compute()

    for run in (
        lambda x, y: net.run(x, out=y),
        lambda x, y: net.run(x, out=[y], timeout=100),
        lambda x, y: model.run_by_index(0, [x], [y]),
        lambda x, y: model.run_by_index(0, [over(x)], [over(y)]),
        through_nnapi,
    ):
        x, y = torch.tensor(X), torch.zeros(1, 3)
        run(x, y)
        assert (y.tolist(), addresses.pop()) == ([[0, -1, -2]], [x.data_ptr(), y.data_ptr()])
    with pytest.raises(nnkiln.InputError, match="cannot be shared"):
        net.run(torch.zeros(1, 3, requires_grad=True))
