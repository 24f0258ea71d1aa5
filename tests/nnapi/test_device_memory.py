"""Memory from a descriptor stays on the OpenCL device, until the host or another device needs what it holds."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nnapi.models import BOOLS, F32, I32, Net, compiled, counter, doubler, fails, floats
from support import opencl

from nnkiln import nnapi
from nnkiln.backends.opencl import obstacles
from nnkiln.nnapi import OperandType

SIZE = 4096
X, NBYTES = floats(SIZE), 4 * SIZE
STATUS_BYTES = 8  # there and back


@pytest.fixture(params=[opencl.with_own_memory, opencl.with_shared_memory])
def gpu(request, monkeypatch):
    opencl.require()
    opencl.pretend(monkeypatch, request.param)
    return nnapi.devices()[2]


@pytest.fixture
def traffic(monkeypatch):
    return opencl.Traffic(monkeypatch)


def memory_for(inputs=(), outputs=(), dimensions=()):
    """Each role is a compilation, or one with an index."""
    desc = nnapi.MemoryDesc()
    for add, roles in ((desc.add_input_role, inputs), (desc.add_output_role, outputs)):
        for role in roles:
            add(*(role if isinstance(role, tuple) else (role, 0)))
    desc.set_dimensions(dimensions)
    desc.finish()
    return nnapi.Memory.from_desc(desc)


def ready(compilation, inputs, outputs):
    execution = nnapi.Execution(compilation)
    execution.set_reusable()
    for kind, values in (("input", inputs), ("output", outputs)):
        for index, value in enumerate(values):
            getattr(execution, f"set_{kind}{'_from_memory' * isinstance(value, nnapi.Memory)}")(index, value)
    return execution


def compute(compilation, inputs, outputs):
    ready(compilation, inputs, outputs).compute()


def shared_file(tmp_path, nbytes):
    """Memory that the host can see, and its bytes."""
    array = np.memmap(tmp_path / "bytes", np.uint8, "w+", shape=nbytes)
    with (tmp_path / "bytes").open("r+b") as file:
        return nnapi.Memory.from_fd(nbytes, mmap.PROT_READ | mmap.PROT_WRITE, file.fileno()), array


def test_an_output_that_is_the_next_input_never_crosses(gpu, traffic):
    first, second, y = compiled(doubler(SIZE), gpu), compiled(doubler(SIZE), gpu), floats(SIZE)
    a, b = memory_for([second], [first]), memory_for([first], [second])
    compute(first, [X], [a])
    there, back, burst = ready(second, [a], [b]), ready(first, [b], [a]), nnapi.Burst(second)
    traffic.clear()
    there.compute()
    back.start_compute().wait()
    there.burst_compute(burst)
    back.start_compute_with_dependencies([]).wait()
    assert traffic.crossed <= 4 * STATUS_BYTES
    assert back.output_dimensions(0) == (SIZE,)
    compute(second, [a], [y])
    np.testing.assert_array_equal(y, X * 64)


def test_one_memory_may_be_an_executions_input_and_its_output(gpu, traffic):
    net, y = Net(), floats(SIZE)
    x = net.input(F32, SIZE)
    reverser = compiled(net.finish(net.op("REVERSE", [x, np.int32([0])], OperandType(F32, [SIZE]))), gpu)
    state = memory_for([reverser], [reverser])
    compute(reverser, [X], [state])
    traffic.clear()
    compute(reverser, [state], [state])
    assert traffic.crossed <= STATUS_BYTES
    traffic.clear()
    for _ in range(2):
        compute(reverser, [state], [state])
    assert traffic.allocations == []
    compute(reverser, [state], [y])
    np.testing.assert_array_equal(y, X[::-1])


def test_a_copy_crosses_only_to_or_from_the_host(gpu, traffic, tmp_path):
    double, (file, contents) = compiled(doubler(SIZE), gpu), shared_file(tmp_path, NBYTES)
    a, b, c = (memory_for([double], [double]) for _ in range(3))
    contents.view(np.float32)[:] = X
    traffic.clear()
    file.copy_to(a)
    for _ in range(3):
        compute(double, [a], [b])
    b.copy_to(c)
    compute(double, [c], [b])
    b.copy_to(file)
    assert [[n for n in each if n > STATUS_BYTES] for each in (traffic.writes, traffic.reads)] == [[NBYTES]] * 2
    np.testing.assert_array_equal(contents.view(np.float32), X * 4)
    file.copy_to(a)
    compute(double, [a], [b])
    a.copy_to(c)
    for memory, factor in ((b, 8), (c, 4)):
        memory.copy_to(file)
        np.testing.assert_array_equal(contents.view(np.float32), X * factor)


def test_devices_take_turns_with_one_memory(gpu, traffic):
    on_gpu, on_cpu, y = compiled(doubler(SIZE), gpu), compiled(doubler(SIZE)), floats(SIZE)
    a, b = (memory_for([on_gpu, on_cpu], [on_gpu, on_cpu]) for _ in range(2))
    compute(on_gpu, [X], [a])
    traffic.clear()
    for compilation in (on_cpu, on_gpu, on_cpu):
        compute(compilation, [a], [b])
    assert [n for n in traffic.writes + traffic.reads if n > STATUS_BYTES] == [NBYTES]
    compute(on_gpu, [b], [a])
    assert ready(on_gpu, [a], [y]).profile(runs=1).rows
    compute(on_cpu, [a], [y])
    np.testing.assert_array_equal(y, X * 16)


def test_threads_read_one_memory_at_once(gpu):
    compilations = [compiled(doubler(SIZE), device) for device in (gpu, None)]
    memory, results = memory_for(compilations, compilations), np.zeros((8, SIZE), np.float32)
    for writer in compilations:
        compute(writer, [X], [memory])
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda at: compute(compilations[at % 2], [memory], [results[at]]), range(8)))
        assert (results == X * 4).all()


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
def test_an_operation_on_the_cpu_gets_what_it_reads(gpu, monkeypatch):
    monkeypatch.setattr(obstacles, "obstacle", lambda node, *_: "a test says so" * (node.name == "NEG"))
    net, vector = Net(), OperandType(F32, [SIZE])
    x = net.input(F32, SIZE)
    twice = net.op("ADD", [x, x, 0], vector)
    mixed = compiled(net.finish(twice, net.op("NEG", [twice], vector), net.op("NEG", [x], vector)), gpu)
    assert mixed.fallbacks == [1, 2]
    double, results = compiled(doubler(SIZE), gpu), np.zeros((3, SIZE), np.float32)
    source, outputs = memory_for([mixed], [double]), [memory_for([double], [(mixed, at)]) for at in range(3)]
    compute(double, [X], [source])
    compute(mixed, [source], outputs)
    for output, result in zip(outputs, results, strict=True):
        compute(double, [output], [result])
    np.testing.assert_array_equal(results, [X * 8, X * -8, X * -4])


@pytest.mark.parametrize("name", ["RESHAPE", "TRANSPOSE", "FILL"])
def test_an_option_or_a_shape_may_come_from_the_device(name, gpu):
    net, pair = Net(), OperandType(I32, [2])
    adder = compiled(net.finish(net.op("ADD", [net.input(I32, 2), np.int32([1, 0]), 0], pair)), gpu)
    net, x = Net(), floats(2, 3)
    numbers = net.input(I32, 2)
    user = compiled(net.finish(net.op(name, [numbers, 1.0] if name == "FILL" else [x, numbers], F32)), gpu)
    memory, y = memory_for([user], [adder]), floats(6)
    compute(adder, [np.int32([0, 0] if name == "TRANSPOSE" else [2, 2])], [memory])
    (execution := ready(user, [memory], [y])).compute()
    assert execution.output_dimensions(0) == (3, 2)
    np.testing.assert_array_equal(y, {"RESHAPE": x, "TRANSPOSE": x.T, "FILL": np.ones(6)}[name].ravel())


def test_any_byte_but_zero_is_true(gpu, traffic, tmp_path):
    net, (file, contents) = Net(), shared_file(tmp_path, SIZE)
    negate = compiled(net.finish(net.op("LOGICAL_NOT", [net.input(BOOLS, SIZE)], OperandType(BOOLS, [SIZE]))), gpu)
    a, b = (memory_for([negate], [negate]) for _ in range(2))
    contents[:] = truths = np.arange(SIZE) % 3
    file.copy_to(a)
    compute(negate, [a], [b])
    traffic.clear()
    compute(negate, [b], [a])
    assert traffic.crossed <= STATUS_BYTES
    a.copy_to(file)
    np.testing.assert_array_equal(contents, truths != 0)


def test_a_result_of_another_shape_fails_and_spoils_the_memory(gpu):
    double = compiled(doubler(0), gpu)
    memory, y = memory_for([double], [double], dimensions=(4,)), floats(4)
    reader = nnapi.Execution(double)
    reader.set_reusable()
    reader.set_input_from_memory(0, memory, type=OperandType(F32, [4]))
    reader.set_output(0, y)
    with fails("OP_FAILED", r"came out as \[9\]"):
        compute(double, [floats(9)], [memory])
    with fails("OP_FAILED", "nothing has been written"):
        reader.compute()
    compute(double, [X[:4]], [memory])
    reader.compute()
    np.testing.assert_array_equal(y, X[:4] * 4)


def test_the_memory_serves_again_after_a_timeout(gpu):
    count, y = compiled(counter(), gpu), floats(1)
    total = memory_for([(count, 1)], [count])
    endless = ready(count, [[0.0], [5.0]], [total])
    endless.set_loop_timeout(20_000_000)
    with fails("MISSED_DEADLINE_TRANSIENT"):
        endless.compute()
    compute(count, [[2.0], [5.0]], [total])
    compute(count, [[4.0], total], [y])
    assert y == 8
