"""Compilations, executions, events and memory."""

import gc
import mmap
import os
import select
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from nnapi.models import F32, I32, Net, compiled, counter, doubler, fails, floats

from nnkiln import FallbackWarning, nnapi
from nnkiln.nnapi import DurationCode, OperandType
from nnkiln.nnapi.plan import Runner

READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def ready(compilation, inputs, output, reusable=False):
    execution = nnapi.Execution(compilation)
    execution.set_reusable(reusable)
    for index, value in enumerate(inputs):
        execution.set_input(index, value)
    execution.set_output(0, output)
    return execution


@pytest.fixture(scope="module")
def pair():
    """Doubles two floats."""
    return compiled(doubler(2), nnapi.devices()[0])


@pytest.fixture
def fence():
    descriptor = os.eventfd(0)
    yield descriptor
    os.eventfd_write(descriptor, 1)
    os.close(descriptor)


def is_readable(descriptor):
    return bool(select.select([descriptor], [], [], 0)[0])


def test_a_compilation_checks_its_settings_and_its_state():
    compilation = nnapi.Compilation(doubler(2))
    for call in (
        lambda: compilation.set_preference(3),
        lambda: compilation.set_priority(0),
        lambda: compilation.set_timeout(1),
        lambda: compilation.set_caching(".", b"short"),
    ):
        with fails("BAD_DATA"):
            call()
    for make in (nnapi.Execution, nnapi.Burst, lambda c: c.preferred_memory_alignment_for_input(0)):
        with fails("BAD_STATE"):
            make(compilation)
    compilation.finish()
    assert compilation.preferred_memory_alignment_for_output(0) == 64
    with fails("BAD_DATA", "no input 1"):
        compilation.preferred_memory_padding_for_input(1)
    for call in (compilation.finish, lambda: compilation.set_preference(0), lambda: compilation.set_priority(100)):
        with fails("BAD_STATE"):
            call()


def test_a_compilation_that_misses_its_deadline_is_of_no_use(device):
    compilation = nnapi.Compilation(doubler(2), [device])
    compilation.set_timeout(1)
    with fails("MISSED_DEADLINE_TRANSIENT"):
        compilation.finish()
    with fails("BAD_STATE", "failed"):
        nnapi.Execution(compilation)


def test_a_cache_folder_spares_compiling_again_and_a_reused_token_does_no_harm(tmp_path, builds):
    for size, compiled_so_far in ((2, 1), (2, 1), (3, 2)):
        compilation = nnapi.Compilation(doubler(size))
        compilation.set_caching(tmp_path, bytes(32))
        compilation.finish()
        assert compilation.run([1] * size)[0].tolist() == [2] * size
        assert len(builds) == compiled_so_far


@pytest.mark.slow
def test_opencl_is_a_device_that_yields_to_the_cpu():
    cpu, reference, opencl = nnapi.devices()
    assert doubler(2).supported_operations([opencl]) == [True]
    assert compiled(doubler(2), opencl).run([1, 2])[0].tolist() == [2, 4]
    assert nnapi.Compilation(doubler(2), [reference, opencl]).device == opencl
    assert nnapi.Compilation(doubler(2), [opencl, cpu]).device == cpu


def test_bad_arguments_are_refused(pair):
    execution, x = nnapi.Execution(pair), floats(2)
    for call, message in (
        (lambda: execution.set_input(1, x), "no input 1"),
        (lambda: execution.set_input(0, floats(3)), "takes 8 bytes, not 12"),
        (lambda: execution.set_input(0, floats(2, 1)), "shape"),
        (lambda: execution.set_input(0, x, OperandType(F32, [1, 2])), "may only add"),
        (lambda: execution.set_output(0, bytearray(4)), "takes 8 bytes"),
        (lambda: execution.set_output(0, bytes(8)), "read-only"),
        (lambda: execution.set_output(0, floats(4)[::2]), "contiguous"),
        (execution.compute, "input 0 has not been set"),
        (lambda: nnapi.Execution(compiled(doubler(0))).set_input(0, bytes(8)), "full shape"),
        (lambda: nnapi.Execution(compiled(doubler(2))).set_measure_timing(), "one device"),
        (lambda: execution.burst_compute(nnapi.Burst(compiled(doubler(2)))), "another compilation"),
        (lambda: pair.run(), "takes 1 input"),
        (lambda: nnapi.Compilation(doubler(2), nnapi.devices()[0]), "in a list"),
    ):
        with fails("BAD_DATA", message):
            call()


@pytest.mark.parametrize(("wrong", "code"), [(None, "UNEXPECTED_NULL"), ("text", "BAD_DATA")])
def test_an_object_of_the_wrong_kind_has_a_result_code(pair, file, wrong, code):
    execution = ready(pair, [floats(2)], floats(2))
    for call, kind in (
        (nnapi.Compilation, "Model"),
        (nnapi.Execution, "Compilation"),
        (nnapi.Burst, "Compilation"),
        (nnapi.Memory.from_desc, "MemoryDesc"),
        (nnapi.Memory.from_fd(4, READ_WRITE, file.fileno()).copy_to, "Memory"),
        (execution.burst_compute, "Burst"),
        (lambda event: execution.start_compute_with_dependencies([event]), "Event"),
        (lambda memory: nnapi.Execution(pair).set_input_from_memory(0, memory), "Memory"),
        (lambda compilation: nnapi.MemoryDesc().add_input_role(compilation, 0), "Compilation"),
        (lambda memory: nnapi.Model().set_operand_value_from_memory(0, memory, 0, 4), "Memory"),
        (lambda model: nnapi.Model().set_operand_value_from_model(0, model), "Model"),
    ):
        with fails(code, f"takes an nnapi.{kind}, not"):
            call(wrong)
    execution.compute()


def test_each_call_needs_its_state(pair):
    execution = ready(pair, [floats(2)], floats(2))
    for call in (
        lambda: execution.set_input(0, floats(2)),
        execution.enable_input_and_output_padding,
        lambda: execution.output_dimensions(0),
        execution.duration,
    ):
        with fails("BAD_STATE"):
            call()
    execution.compute()
    for call in (execution.compute, execution.start_compute, execution.set_reusable, execution.duration):
        with fails("BAD_STATE"):
            call()


@pytest.mark.parametrize("size", [0, 3])
def test_a_reusable_execution_reads_its_buffers_again_and_compiles_once(builds, size):
    x, y = floats(6)[::2], floats(3)
    execution = ready(compiled(doubler(size)), [x], y, reusable=True)
    for number in range(5):
        x[:] = number
        execution.compute()
        assert y.tolist() == [2 * number] * 3
    assert len(builds) == 1


def test_padded_unaligned_and_overlapping_buffers(device):
    room = bytearray(b"\xff" + np.float32([1, 2, 7]).tobytes())
    execution = nnapi.Execution(compiled(doubler(2), device))
    execution.enable_input_and_output_padding()
    execution.set_input(0, memoryview(room)[1:])
    execution.set_output(0, memoryview(room)[1:])
    execution.compute()
    assert room == b"\xff" + np.float32([2, 4, 7]).tobytes()


def test_an_output_tells_its_shape_also_when_its_buffer_is_too_small(device):
    compilation, x, small = compiled(doubler(), device), floats(2, 3), np.zeros(5, np.float32)
    execution = ready(compilation, [x], small)
    with fails("OUTPUT_INSUFFICIENT_SIZE", r"\[2, 3\]"):
        execution.compute()
    assert execution.output_dimensions(0) == (2, 3)
    assert not small.any()
    unwanted = ready(compilation, [x], None)
    unwanted.compute()
    assert unwanted.output_dimensions(0) == (2, 3)


def test_an_output_must_have_the_shape_that_the_client_gave(device):
    execution = nnapi.Execution(compiled(doubler(0, 0), device))
    execution.set_input(0, floats(2, 3).tobytes(), OperandType(F32, [2, 3]))
    execution.set_output(0, floats(6), OperandType(F32, [3, 2]))
    with fails("OP_FAILED", r"came out as \[2, 3\]"):
        execution.compute()
    with fails("BAD_STATE", "failed"):
        execution.output_dimensions(0)


def test_durations_are_nested(pair):
    execution = ready(pair, [floats(2)], floats(2))
    execution.set_measure_timing()
    execution.start_compute_with_dependencies([]).wait()
    hardware, driver, fenced_hardware, fenced_driver = map(execution.duration, DurationCode)
    assert 0 < hardware == fenced_hardware <= fenced_driver <= driver
    with fails("BAD_DATA"):
        execution.duration(4)


@pytest.mark.parametrize("limit", ["set_loop_timeout", "set_timeout"])
def test_an_endless_loop_ends_when_its_time_is_up(device, limit):

    execution = ready(compiled(counter(), device), [[0.0], [3.0]], floats(1))
    getattr(execution, limit)(30_000_000)
    event = execution.start_compute()
    with fails("MISSED_DEADLINE_TRANSIENT"):
        event.wait()
    with fails("BAD_DATA", "fence"):
        event.sync_fence_fd()


def test_start_compute_returns_before_the_work_is_done(pair, monkeypatch):
    gate, run, y = threading.Event(), Runner.run, np.zeros(2, np.float32)
    monkeypatch.setattr(Runner, "run", lambda *arguments: gate.wait(60) and run(*arguments))
    event = ready(pair, [[1, 2]], y).start_compute()
    assert not y.any()
    gate.set()
    event.wait()
    assert y.tolist() == [2, 4]


def test_a_deadline_that_has_passed_fails_any_model(pair):
    execution = ready(pair, [floats(2)], floats(2))
    execution.set_timeout(1)
    with fails("MISSED_DEADLINE_TRANSIENT"):
        execution.compute()


def test_executions_wait_for_their_fences(pair, fence):
    x, y, z = np.zeros((3, 2), np.float32)
    first, second = ready(pair, [x], y, reusable=True), ready(pair, [y], z)
    doubled = first.start_compute_with_dependencies([nnapi.Event.from_sync_fence_fd(fence)])
    done = second.start_compute_with_dependencies([doubled]).sync_fence_fd()
    del second  # it is in flight, and so is its event
    with fails("BAD_STATE", "being computed"):
        first.compute()
    assert not is_readable(done)
    x[:] = 1, 2
    os.eventfd_write(fence, 1)
    nnapi.Event.from_sync_fence_fd(done).wait()
    os.close(done)
    assert z.tolist() == [4, 8]


def test_a_failure_passes_down_the_dependencies(pair):
    failing, y = ready(compiled(doubler(0)), [floats(2)], floats(1), reusable=True), np.zeros(2, np.float32)
    with fails("BAD_DATA", "must be known"):
        failing.start_compute_with_dependencies([])
    with fails("OP_FAILED", "dependency failed with OUTPUT_INSUFFICIENT_SIZE"):
        ready(pair, [floats(2)], y).start_compute_with_dependencies([failing.start_compute()]).wait()
    assert not y.any()


def test_a_failure_passes_through_a_fence(pair):
    late, y = ready(pair, [floats(2)], floats(2)), np.zeros(2, np.float32)
    fence = late.start_compute_with_dependencies([], duration=1).sync_fence_fd()
    with fails("OP_FAILED", "fence is in an error state"):
        ready(pair, [floats(2)], y).start_compute_with_dependencies([nnapi.Event.from_sync_fence_fd(fence)]).wait()
    os.close(fence)
    assert not y.any()


def test_threads_share_a_compilation(device):
    compilation, results = compiled(doubler(0), device), {}

    def work(number):
        x = floats(number % 2 + 1, seed=number)
        results[number] = all((compilation.run(x)[0] == 2 * x).all() for _ in range(50))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(4), True)


def test_a_fallback_is_visible(monkeypatch):
    net = Net()
    scores = net.op("RELU", [net.input(F32, 1, 2)], F32)
    model = net.finish(
        net.op("BOX_WITH_NMS_LIMIT", [scores, floats(1, 8), [0], 0.0, -1, 0, 0.5, 1.0, 0.0], F32, F32, I32, I32)[0]
    )
    assert compiled(model).fallbacks == []
    monkeypatch.setattr("nnkiln.compiler.lowering.registry.MAX_COMPILED_ELEMENTS", 7)  # which the boxes exceed
    with pytest.warns(FallbackWarning, match="BOX_WITH_NMS_LIMIT"):
        assert compiled(model).fallbacks == [1]
    assert compiled(model, nnapi.devices()[1]).fallbacks == []


def test_dropped_objects_are_freed(fence):
    def descriptors():
        gc.collect()
        return len(list(Path("/proc/self/fd").iterdir()))

    before, compilation = descriptors(), compiled(doubler(2))
    execution = ready(compilation, [floats(2)], floats(2))
    os.eventfd_write(fence, 1)
    execution.start_compute_with_dependencies([nnapi.Event.from_sync_fence_fd(fence)]).wait()
    watched = weakref.ref(compilation._plan)
    del compilation, execution
    assert descriptors() <= before
    assert watched() is None


@pytest.fixture
def file(tmp_path):
    """Holds the floats 0 to 2047."""
    path = tmp_path / "floats"
    path.write_bytes(np.arange(2048, dtype=np.float32).tobytes())
    with path.open("r+b", buffering=0) as opened:
        yield opened


def test_a_mapped_file_holds_constants_inputs_and_outputs(device, file):
    memory, net = nnapi.Memory.from_fd(24, READ_WRITE, file.fileno(), offset=4100), Net()
    constant = net.operand(OperandType(F32, [2]))
    net.model.set_operand_value_from_memory(constant, memory, 0, 8)
    execution = nnapi.Execution(compiled(net.finish(net.op("ADD", [net.input(F32, 2), constant, 0], F32)), device))
    execution.set_input_from_memory(0, memory, 8, 8)
    execution.set_output_from_memory(0, memory, 16, 8)
    del memory
    execution.compute()
    assert np.fromfile(file, np.float32)[1028:1032].tolist() == [1028, 1025 + 1027, 1026 + 1028, 1031]


def test_bad_mappings_and_regions_are_refused(pair, file):
    memory, execution = nnapi.Memory.from_fd(16, mmap.PROT_READ, file.fileno()), nnapi.Execution(pair)
    for call, message in (
        (lambda: nnapi.Memory.from_fd(0, READ_WRITE, file.fileno()), "size"),
        (lambda: nnapi.Memory.from_fd(8, READ_WRITE, -1), "descriptor"),
        (lambda: nnapi.Memory.from_fd(8, READ_WRITE, file.fileno(), 8188), "past the end"),
        (lambda: execution.set_input_from_memory(0, memory, 12, 8), "no part"),
        (lambda: execution.set_input_from_memory(0, memory), "no part"),
        (lambda: execution.set_output_from_memory(0, memory, 0, 8), "read-only"),
    ):
        with fails("BAD_DATA", message):
            call()


def memory_for(compilation, *roles, dimensions=()):
    desc = nnapi.MemoryDesc()
    for role in roles:
        getattr(desc, f"add_{role}_role")(compilation, 0)
    desc.set_dimensions(dimensions)
    desc.finish()
    return nnapi.Memory.from_desc(desc)


def test_memory_from_a_descriptor_carries_a_result_to_the_next_execution(file):
    compilation, y = compiled(doubler(0)), floats(2)
    between = memory_for(compilation, "input", "output", dimensions=(2,))
    first, second = nnapi.Execution(compilation), nnapi.Execution(compilation)
    first.set_input(0, [1, 2])
    first.set_output_from_memory(0, between)
    second.set_reusable()
    second.set_input_from_memory(0, between, type=OperandType(F32, [2]))
    second.set_output(0, y)
    with fails("OP_FAILED", "nothing has been written"):
        second.compute()
    first.compute()
    second.compute()
    assert y.tolist() == [4, 8]
    between.copy_to(nnapi.Memory.from_fd(8, READ_WRITE, file.fileno()))
    assert np.fromfile(file, np.float32)[:3].tolist() == [2, 4, 2]


def test_memory_from_a_descriptor_keeps_to_its_roles(pair, file):
    memory, execution, desc = memory_for(pair, "input"), nnapi.Execution(pair), nnapi.MemoryDesc()
    desc.add_input_role(pair, 0)
    for call, message in (
        (lambda: execution.set_output_from_memory(0, memory), "roles"),
        (lambda: nnapi.Execution(compiled(doubler(2))).set_input_from_memory(0, memory), "roles"),
        (lambda: execution.set_input_from_memory(0, memory, 0, 8), "whole"),
        (
            lambda: (model := nnapi.Model()).set_operand_value_from_memory(model.add_operand(F32, [2]), memory, 0, 8),
            "roles",
        ),
        (lambda: memory.copy_to(memory_for(pair, "output")), "nothing has been written"),
        (lambda: nnapi.Memory.from_fd(4, READ_WRITE, file.fileno()).copy_to(memory), "4 bytes"),
        (lambda: desc.add_input_role(pair, 0), "already"),
        (lambda: desc.add_output_role(pair, 0, frequency=0), "frequency"),
        (lambda: desc.add_output_role(compiled(doubler(3)), 0), "contradict"),
        (nnapi.MemoryDesc().finish, "no role"),
    ):
        with fails("BAD_DATA", message):
            call()
    with fails("BAD_STATE"):
        nnapi.Memory.from_desc(desc)
    with fails("OP_FAILED", "not known"):
        memory_for(compiled(doubler(0)), "input")


def test_unspecified_dimensions_share_one_program(builds):
    net, weights = Net(), np.linspace(-1, 1, 8 * 27, dtype=np.float32).reshape(8, 3, 3, 3)
    x = net.input(F32, 0, 0, 0, 3)
    y = net.op("CONV_2D", [x, weights, np.ones(8, np.float32), 1, 1, 1, 1, 2, 2, 1], OperandType(F32, [0, 0, 0, 8]))
    model = net.finish(net.op("MEAN", [y, np.array([1, 2], np.int32), 0], OperandType(F32, [0, 8])))
    reference, cpu = (compiled(model, device) for device in nnapi.devices()[:2])
    for shape in ((1, 8, 8, 3), (2, 5, 9, 3), (3, 1, 1, 3), (1, 33, 2, 3)):
        image = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        (actual,), (expected,) = cpu.run(image), reference.run(image)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert len(builds) == 1
