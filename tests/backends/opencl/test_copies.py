"""What crosses between the host and a device, to the byte."""

import gc
import mmap
import threading
import weakref

import numpy as np
import pytest
from support import boolean, f32, model_of, opencl, single_op
from support.flow import graph, ints, loop

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, copying, memory, queues, session
from nnkiln.compiler.ir import Buffer, If, Map, Program, Role, View
from nnkiln.graph import DType
from nnkiln.graph import memory as graph_memory

FLOAT = np.dtype(np.float32)
STATUS_BYTES = 4


def view(size, role, dtype=DType.FLOAT32):
    return View.dense(Buffer(dtype, size, role), (size,))


def loaded(program):
    backend = OpenClBackend()
    return backend.load(backend.compile(program))


def adder(size):
    a, b, total = view(size, Role.INPUT), view(size, Role.INPUT), view(size, Role.OUTPUT)
    return loaded(Program((Map.of(total, lambda at: a[at] + b[at]),), (a.buffer, b.buffer), (total.buffer,)))


def randoms(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def on_pages(array):
    placed = np.frombuffer(mmap.mmap(-1, array.nbytes), array.dtype)
    placed[:] = array
    return placed


def test_a_small_run_is_one_wait_and_at_most_one_copy_each_way(way, traffic):
    add, (a, b), total = adder(64), randoms(2, 64), np.empty(64, np.float32)
    add((b, b, total))
    traffic.clear()
    add((a, b, total))
    np.testing.assert_array_equal(total, a + b)
    copies = ([512 + STATUS_BYTES], [256 + 256]) if way == "pinned" else ([], [])
    assert (traffic.writes, traffic.reads, traffic.waits, traffic.allocations) == (*copies, 1, [])
    assert traffic.staged == 3 * 256


@pytest.mark.parametrize("helpers", [0, 3])
def test_large_arrays_go_in_parts(helpers, way, traffic, monkeypatch):
    monkeypatch.setattr(copying, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(copying, "allowed_cores", lambda: helpers + 1)
    waiting = copying._helpers.__wrapped__()
    monkeypatch.setattr(copying, "_helpers", lambda: waiting)
    add, (a, b), total = adder(1600), randoms(2, 1600), np.empty(1600, np.float32)
    traffic.clear()
    add((a, b, total))
    np.testing.assert_array_equal(total, a + b)
    if way == "pinned":
        assert (sum(traffic.writes), sum(traffic.reads)) == (2 * 6400 + STATUS_BYTES, 256 + 6400)
        assert max(traffic.writes + traffic.reads) < 3000
    else:
        assert traffic.copied == 0


def test_a_cancelled_copy_touches_nothing(monkeypatch):
    monkeypatch.setattr(copying, "_helpers", lambda: None)
    target = np.zeros(1 << 20, np.uint8)
    copy = copying.Copy(target, np.ones_like(target))
    copy.cancel()
    copy.finish()
    assert not target.any()


def test_copies_need_no_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(copying, "allowed_cores", lambda: 4)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert copying._helpers.__wrapped__() is None


def test_large_arrays_that_start_a_page_are_used_where_they_lie(way, traffic):
    size = memory.FEWEST_BORROWED_BYTES // 4
    add, (a, b, total) = adder(size), map(on_pages, randoms(3, size))
    a.flags.writeable = False
    astray = on_pages(randoms(size + 1))[1:]
    for second, staged in ((b, 0), (astray, b.nbytes), (a, a.nbytes), (b, 0)):
        traffic.clear()
        add((a, second, total))
        np.testing.assert_array_equal(total, a + second)
        assert traffic.staged == (staged if way == "mapped" else 3 * a.nbytes)
        assert (traffic.copied == 0) == (way == "mapped")


def test_a_run_that_is_given_up_leaves_the_callers_memory_alone(monkeypatch):
    opencl.pretend(monkeypatch, opencl.with_shared_memory)
    monkeypatch.setattr(session, "FEWEST_BORROWED_BYTES", 256)
    finish, finished = queues.Queue.finish, []
    monkeypatch.setattr(queues.Queue, "finish", lambda queue: finished.append(finish(queue)))
    same = graph([boolean(), f32(64)], lambda b, x, y: [b.apply("LOGICAL_OR", x, x), b.apply("NEG", y)])
    test = graph([boolean(), f32(64)], lambda b, x, y: x)
    network = nnkiln.compile(model_of(graph([boolean(), f32(64)], lambda b, *xs: loop(b, xs)), test, same), "opencl")
    finished.clear()
    with pytest.raises(TimeoutError):
        network.run(np.array(True), on_pages(randoms(64)), timeout=0.05)
    assert len(finished) == 1


def test_the_device_has_the_only_copy_of_the_weights(way, traffic):
    table, result = View.dense(Buffer.constant(randoms(4096)), (4096,)), view(4096, Role.OUTPUT)
    backend = OpenClBackend()
    image = backend.compile(Program((Map.of(result, lambda at: table[at] * 2.0),), (), (result.buffer,)))
    executable, doubled = backend.load(image), np.empty(4096, np.float32)
    packed = weakref.ref([*image.weights.values()][1])
    del image
    gc.collect()
    assert packed() is None
    assert traffic.writes == [4 * 4096]
    executable((doubled,))
    np.testing.assert_array_equal(doubled, randoms(4096) * 2)


def test_any_argument_may_be_on_the_device(way, traffic):
    add, (a, b), total = adder(4096), randoms(2, 4096), np.empty(4096, np.float32)
    first, second, third = add.home.hold(a), add.home.zeros((4096,), FLOAT), add.home.empty((4096,), FLOAT)
    traffic.clear()
    add((first, second, third))
    add((third, first, second))
    assert (traffic.staged, traffic.copied) == (0, 4 * STATUS_BYTES * (way == "pinned"))
    assert max(traffic.allocations) <= 256
    add((second, b, total))
    np.testing.assert_array_equal(total, a + a + b)
    add((a, b, first))
    np.testing.assert_array_equal(first.fetch(), a + b)


def test_a_write_has_arrived_before_another_queue_reads(way, monkeypatch):
    """OpenCL 1.2 lets a blocking write return as soon as the driver has copied the host's bytes."""
    write, finish, staged = queues.Queue.write, queues.Queue.finish, []

    def stage(queue, buffer, offset, source, waits=False):
        if waits:
            staged.append((queue, buffer, offset, source.copy()))
        else:
            write(queue, buffer, offset, source)

    def deliver(queue):
        while staged and staged[0][0] is queue:
            write(*staged.pop(0), waits=True)
        finish(queue)

    monkeypatch.setattr(queues.Queue, "write", stage)
    monkeypatch.setattr(queues.Queue, "finish", deliver)
    add, (a, b), total = adder(64), randoms(2, 64), np.empty(64, np.float32)
    add((add.home.hold(a), b, total))
    np.testing.assert_array_equal(total, a + b)


def test_an_output_updates_an_array_on_the_device_in_place(way, traffic):
    old, row, new = view(4096, Role.INPUT), view(4, Role.INPUT), view(4096, Role.OUTPUT)
    write = Map.of(new.sliced(0, 8, 4), lambda at: row[at])
    update = loaded(Program((write,), (old.buffer, row.buffer), (new.buffer,), updates={0: 0}))
    cache, expected = update.home.hold(randoms(4096)), randoms(4096)
    traffic.clear()
    update((cache, np.ones(4, np.float32), cache))
    assert traffic.staged == 16
    assert traffic.copied < 512
    expected[8:12] = 1
    np.testing.assert_array_equal(cache.fetch(), expected)


def test_a_condition_may_be_an_argument_anywhere(way):
    flag, result = view(1, Role.INPUT, DType.BOOL), view(1, Role.OUTPUT)
    sides = ((Map.of(result, lambda _, value=value: value),) for value in (1.0, 2.0))
    choose, chosen = loaded(Program((If(flag.buffer, *sides),), (flag.buffer,), (result.buffer,))), randoms(1)
    for place in (np.asarray, choose.home.hold):
        for is_set in (True, False):
            choose((place(np.array([is_set])), chosen))
            assert chosen == 2 - is_set


def test_ctrl_c_leaves_no_read_on_its_way_to_freed_memory(monkeypatch):
    opencl.pretend(monkeypatch, opencl.with_shared_memory)
    flag, result = view(1, Role.INPUT, DType.BOOL), view(1, Role.OUTPUT)
    sides = ((Map.of(result, lambda _, value=value: value),) for value in (1.0, 2.0))
    choose, pending = loaded(Program((If(flag.buffer, *sides),), (flag.buffer,), (result.buffer,))), []

    def interrupted(queue, buffer, offset, target, waits=False):
        if waits:
            raise KeyboardInterrupt
        pending.append(target)

    monkeypatch.setattr(queues.Queue, "read", interrupted)
    monkeypatch.setattr(queues.Queue, "finish", lambda queue: pending.clear())
    with pytest.raises(KeyboardInterrupt):
        choose((np.array([True]), randoms(1)))
    assert not pending


def test_many_sizes_share_one_session_that_seldom_grows(way, traffic, monkeypatch):
    def build(b, x):
        return b.apply("SUB", x, b.apply("MEAN", x, ints(b, [0]), keep_dims=True))

    network = nnkiln.compile(model_of(graph([f32(1, 64, shape_signature=(-1, 64))], build)), "opencl", strict=True)
    network.run(randoms(2, 64))
    monkeypatch.setattr(session.Session, "__init__", lambda *_: pytest.fail("a second session"))
    traffic.clear()
    for rows in [*range(2, 1000, 7), 3, 500]:
        x = randoms(rows, 64)
        np.testing.assert_allclose(network.run(x)[0], x - x.mean(0), atol=1e-6)
    assert len(traffic.allocations) < 30
    assert max(traffic.allocations) < 1.5 * 2 * 1000 * 256


def test_what_the_host_cannot_hold_is_refused_and_smaller_runs_go_on(way, monkeypatch):
    network = nnkiln.compile(single_op("NEG", [f32(1, shape_signature=(-1,))], f32()), "opencl")
    network.run(randoms(2))
    monkeypatch.setattr(graph_memory, "UNCHECKED_BYTES", 0)
    monkeypatch.setattr(graph_memory, "room", lambda: [(60_000, "a test")])
    with pytest.raises(MemoryError, match="the arguments of a run"):
        network.run(randoms(10_000))
    np.testing.assert_array_equal(network.run(randoms(3))[0], -randoms(3))


def test_a_session_keeps_no_array_alive(way):
    add = adder(64)
    arrays = [add.home.hold(each) for each in randoms(3, 64)]
    add(tuple(arrays))
    first = weakref.ref(arrays.pop(0))
    assert first() is None


def test_an_array_on_the_device_is_copied_whole(way):
    home = adder(64).home
    held = home.zeros((2,), FLOAT)
    assert held.fetch().tolist() == [0, 0]
    held.write(np.float32([1, 9, 2])[::2])
    twin = held.copy()
    held.write(home.hold(np.float32([3, 4])))
    assert (twin.fetch().tolist(), held.fetch().tolist()) == ([1, 2], [3, 4])
    with pytest.raises(ValueError, match="do not match"):
        held.read(np.empty(3, np.float32))
