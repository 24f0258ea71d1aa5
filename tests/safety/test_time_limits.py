"""`timeout` and Ctrl-C end work that would take minutes or hours, and leave the network fit to run."""

import _thread
import itertools
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from support import assert_matches, const, f32, i8, i16, i32, model_of, random_inputs, single_op, weights
from support.flow import accumulator, graph
from support.graphs import add_model
from support.layers import conv, window
from support.processes import run_python

import nnkiln
from nnkiln.backends.cpu import backend as cpu
from nnkiln.backends.cpu import codegen, machine
from nnkiln.backends.locks import before_any_fork
from nnkiln.codegen.llvm import polling
from nnkiln.codegen.llvm.context import Slot
from nnkiln.graph import deadlines
from nnkiln.ops.numerics import products

PATIENCE = 20  # seconds; only work that was not ended takes that long


def ones(*shape):
    return np.ones(shape, np.float32)


def pooling(side):
    options = {"padding": "SAME", "filter_height": 4001, "filter_width": 4001}
    return single_op("MAX_POOL_2D", [f32(1, side, side, 1)], f32(), **options), [ones(1, side, side, 1)]


def convolution(side):
    model = single_op("CONV_2D", [f32(1, side, side, 1), weights(f32(16, 601, 601, 1)), None], f32(), **window())
    return model, [ones(1, side, side, 1)]


def product(side):
    """One item of work for a thread, and one call of NumPy."""
    x = np.ones((side * 4, side * 4), np.int16)
    like = i16(*x.shape, scale=1 / 64)
    return single_op("BATCH_MATMUL", [like, like], like), [x, x]


def suppression(side):
    """No two boxes overlap, so each is compared with all before it."""
    count = side * side // 4
    boxes = np.arange(count, dtype=np.float32)[:, None] + np.float32([0, 0, 0.5, 0.5])
    inputs = [f32(count, 4), f32(count), const(1 << 18), const(0.5), const(0.0)]
    return single_op("NON_MAX_SUPPRESSION_V4", inputs, [i32(), i32()]), [boxes, ones(count)]


def errands():
    return [errand._thread for errand in list(deadlines._RUNNING)]


@contextmanager
def ended_by(how):
    """Gives the `timeout` for a call that must not finish."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have had it ignored
    ctrl_c, started = threading.Timer(0.3, _thread.interrupt_main), time.monotonic()
    try:
        with pytest.raises(how):
            if how is KeyboardInterrupt:
                ctrl_c.start()
            yield None if how is KeyboardInterrupt else 0.3
    finally:
        ctrl_c.cancel()
        signal.signal(signal.SIGINT, usual)
    assert time.monotonic() - started < PATIENCE


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
@pytest.mark.parametrize(
    ("case", "name", "threads"),
    [
        (case, name, threads)
        for case in (pooling, convolution, product, suppression)
        for name, threads in (("cpu", 1), ("cpu", 3), ("reference", 1), ("opencl", 1))
        if (case, name) != (suppression, "opencl")  # a user's device leaves that to the CPU
    ],
)
def test_a_long_kernel_is_ended_and_the_network_still_works(case, name, threads, monkeypatch):
    monkeypatch.setattr(cpu, "allowed_cores", lambda: 64)
    (model, long), (_, short) = case(1500), case(4)
    network = nnkiln.compile(model, name, threads)
    for how in (TimeoutError, KeyboardInterrupt):
        with ended_by(how) as timeout:
            network.run(*long, timeout=timeout)
    for thread in errands():
        thread.join(PATIENCE)
    assert errands() == []
    if case is not convolution:  # whose filter is too large to be quick at any size
        assert_matches(network.run(*short, timeout=1000)[0], nnkiln.compile(model, "reference").run(*short)[0])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("scheme", ["float", "int8"])
def test_kernels_that_poll_give_the_same_bytes(scheme, threads, monkeypatch):
    monkeypatch.setattr(cpu, "allowed_cores", lambda: 64)
    model = conv(scheme, (1, 30, 30, 32), (32, 3, 3, 32))
    inputs = random_inputs(model, np.random.default_rng(0))
    expected = nnkiln.compile(model, threads=threads).run(*inputs)
    monkeypatch.setattr(codegen, "_LONG_CYCLES", 0)
    for name in ("_SHORT_LOOP", "_INSTRUCTIONS_BETWEEN_CHECKS", "_NANOSECONDS_BETWEEN_POLLS"):
        monkeypatch.setattr(polling, name, 1)
    network = nnkiln.compile(model, threads=threads)
    with pytest.raises(TimeoutError):
        network.run(*inputs, timeout=0)
    np.testing.assert_array_equal(network.run(*inputs), expected)


def test_a_stop_that_no_kernel_acts_on_is_neither_lost_nor_kept_for_the_next_run():
    """As when the caller's thread polls while it waits for a worker."""
    network = nnkiln.compile(add_model(), threads=1)
    network.run(ones(1, 3))
    (context,) = network._engine.prepare().whole.executable._idle
    context.slots[Slot.STOPPED] = 1
    context.interrupts.raised.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        network.run(ones(1, 3))
    assert network.run(ones(1, 3))[0].tolist() == [[2, 3, 4]]


def test_a_system_without_a_clock_for_generated_code_polls_by_count(monkeypatch):
    model, long = pooling(1500)
    network = nnkiln.compile(model, threads=1)
    monkeypatch.delattr(time, "CLOCK_MONOTONIC")
    with ended_by(TimeoutError) as timeout:
        network.run(*long, timeout=timeout)


def test_a_short_kernel_has_no_code_for_polling(builds):
    nnkiln.compile(conv("float", (1, 56, 56, 64), (64, 3, 3, 64)), threads=1)
    isa = cpu.CpuBackend(1).isa
    assert " cold" not in codegen.generate_module(codegen.prepare(builds[0], isa), isa)[0]


@pytest.mark.parametrize("scheme", ["float", "int8"])
def test_a_launch_in_slices_gives_the_same_bytes(scheme, monkeypatch):
    from nnkiln.backends.opencl import codegen, pacing, session

    model = conv(scheme, (1, 40, 40, 16), (24, 3, 3, 16))
    inputs = random_inputs(model, np.random.default_rng(0))
    expected = nnkiln.compile(model, "opencl").run(*inputs)
    for module in (codegen, pacing, session):
        monkeypatch.setattr(module, "LONG_WORK", 1 << 12)
    np.testing.assert_array_equal(nnkiln.compile(model, "opencl").run(*inputs), expected)


@pytest.mark.parametrize(("a", "b"), [((9, 7), (7, 30)), ((5, 1, 40, 7), (3, 7, 2)), ((1, 900), (900, 1))])
def test_a_product_in_slices_is_the_same(a, b, monkeypatch):
    monkeypatch.setattr(products, "_MOST_AT_ONCE", 32 * 20)
    a, b = (np.random.default_rng(0).integers(-9, 9, shape) for shape in (a, b))
    np.testing.assert_array_equal(products.matmul(a, b), a @ b, strict=True)


def test_ctrl_c_ends_the_folding_of_a_constant():
    def build(g, x):
        image = g.add(weights(f32(1, 1500, 1500, 1)))
        return g.apply("ADD", x, g.apply("MAX_POOL_2D", image, filter_height=4001, filter_width=4001))

    model = model_of(graph([f32(1)], build))
    with ended_by(KeyboardInterrupt):
        nnkiln.compile(model)
    assert nnkiln.compile(add_model()).run([[0, 0, 0]])[0].tolist() == [[1, 2, 3]]


@contextmanager
def stuck_in_llvm(monkeypatch):
    """Until the block ends, whatever is compiled does not finish. Gives an event that is set once something is."""
    has_begun, may_end, emit = threading.Event(), threading.Event(), machine.generate
    with monkeypatch.context() as patch:
        patch.setattr(machine, "generate", lambda *a: (has_begun.set(), may_end.wait(2 * PATIENCE), emit(*a))[2])
        try:
            yield has_begun
        finally:
            may_end.set()


def test_a_timeout_covers_the_compile_for_a_new_size_which_is_not_in_vain(builds, monkeypatch):
    network = nnkiln.compile(add_model(), threads=1)
    with stuck_in_llvm(monkeypatch):
        for _ in range(2):  # the second waits for the first
            with ended_by(TimeoutError) as timeout:
                network.run(ones(2, 3), timeout=timeout)
    assert network.run(ones(2, 3))[0].tolist() == [[2, 3, 4]] * 2
    assert len(builds) == 2


def test_a_timeout_covers_the_wait_for_a_stateful_networks_turn():
    network, may_end, has_turn = nnkiln.compile(accumulator()), threading.Event(), threading.Event()

    def take_a_long_turn():
        with network._engine.turn():
            has_turn.set()
            may_end.wait(2 * PATIENCE)

    (other := threading.Thread(target=take_a_long_turn)).start()
    has_turn.wait()
    with ended_by(TimeoutError) as timeout:
        network.run(ones(2), timeout=timeout)
    may_end.set()
    other.join()
    assert network.run(ones(2), timeout=1000)[0].tolist() == [2, 3]


def interrupted_at_each_moment(work):
    """Yields after each try. A handler may run as a function begins, and after a call of C."""

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(
            ("nnkiln", "contextlib", "threading")
        ):
            moments.append(event)
            if len(moments) == chosen:
                raise KeyboardInterrupt

    usual = sys.getprofile()
    for chosen in itertools.count(1):
        moments, kept = [], []
        try:
            sys.setprofile(interrupt)
            work()
        except KeyboardInterrupt as error:
            kept.append(error)  # as a notebook does
        finally:
            sys.setprofile(usual)
        yield
        if len(moments) < chosen:
            break
    assert chosen > 10


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # as a generator is closed
@pytest.mark.parametrize(("name", "timeout"), [("reference", None), ("cpu", 1000)])
def test_no_ctrl_c_leaves_the_turn_taken_or_the_limit_set(name, timeout):
    network = nnkiln.compile(accumulator(), name)
    network.run(ones(2), timeout=timeout)
    with ThreadPoolExecutor(1) as other:
        for _ in interrupted_at_each_moment(lambda: network.run(ones(2), timeout=timeout)):
            assert not deadlines.is_timed()
            other.submit(network.run, ones(2), timeout=PATIENCE).result()


def test_no_ctrl_c_while_loading_keeps_other_threads_from_compiling():
    def visit():
        with before_any_fork():
            pass

    for _ in interrupted_at_each_moment(visit):
        (other := threading.Thread(target=visit, daemon=True)).start()
        other.join(PATIENCE)
        assert not other.is_alive()


def test_nothing_waits_for_another_threads_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NNKILN_CACHE_MB")
    monkeypatch.setattr(cpu, "allowed_cores", lambda: 64)
    network, threaded = (
        nnkiln.compile(accumulator()),
        nnkiln.compile(conv("float", (1, 30, 30, 32), (32, 3, 3, 32)), threads=7),
    )
    network.signature("scaled")
    other = threading.Thread(target=nnkiln.compile, args=(single_op("ABS", [i8(5, scale=1)], i8(scale=1)), "cpu", 1))
    generate = machine.generate
    with stuck_in_llvm(monkeypatch) as has_begun, monkeypatch.context() as patch:
        other.start()
        has_begun.wait()
        patch.setattr(machine, "generate", generate)
        network.reset()
        assert network.signature("scaled").run(ones(2))[0].tolist() == [1, 2]
        assert pickle.loads(pickle.dumps(network)).run(ones(2))[0].tolist() == [2, 3]  # from the disk cache
        assert nnkiln.compile(add_model(), "reference").run(ones(2, 3))[0].tolist() == [[2, 3, 4]] * 2
        assert nnkiln.compile(add_model(), threads=1).run(ones(1, 3))[0].tolist() == [[2, 3, 4]]
        threaded.run(ones(1, 30, 30, 32))  # which starts its workers
        assert other.is_alive()
    other.join()


@pytest.mark.slow
def test_no_ctrl_c_is_swallowed_by_a_destructor_and_the_process_ends_well():
    script = """
        import signal, time
        import nnkiln
        from nnkiln.backends.cpu import machine
        from support.graphs import add_model

        class Resource:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)
                time.sleep(0.2)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        emit = machine.generate
        machine.generate = lambda *arguments: Resource() and emit(*arguments)
        try:
            nnkiln.compile(add_model(), threads=1)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(script) == "interrupted"


def test_a_profiler_still_works_after_work_was_done_aside_or_given_up():
    script = """
        import cProfile, contextlib, faulthandler
        import numpy as np
        import nnkiln
        from nnkiln.graph import deadlines
        from support import f32, single_op

        faulthandler.dump_traceback_later(60, exit=True)
        x = np.ones(1 << 12, np.float32)
        network = nnkiln.compile(single_op("ABS", [f32(x.size)], f32()), "reference")
        network.run(x, timeout=1000)
        with contextlib.suppress(TimeoutError):
            endless = lambda: [None for _ in iter(int, 1) if False]
            deadlines.within(0, "", lambda: deadlines.aside(endless, is_abrupt=True, must_end=True))
        print(cProfile.Profile().runcall(lambda: "profiled"))
    """
    assert run_python(script) == "profiled"


LATE_COMPILE = """
        import contextlib, faulthandler, os, signal, sys, threading, time
        import nnkiln
        from nnkiln.backends.cpu import backend
        from nnkiln.backends.cpu import parallel
        from nnkiln.graph import deadlines
        from support.graphs import add_model

        def finish(emitter, source, usual=parallel.ParallelEmitter.finish):
            parallel.machine.generate = lambda *a, emit=parallel.machine.generate: (time.sleep(0.2), emit(*a))[1]
            has_begun.set()
            while not may_end.wait(0.02):
                deadlines.check_time()
                emitter._waiting or emitter.submit(source)
            parallel.ParallelEmitter.finish = usual
            return usual(emitter, source)[-1:]

        faulthandler.dump_traceback_later(40, exit=True)
        has_begun, may_end = threading.Event(), threading.Event()
        backend.allowed_cores = lambda: 64
        network = nnkiln.compile(add_model(), threads=2)
        parallel.ParallelEmitter.finish = finish
        with contextlib.suppress(TimeoutError):
            network.run([[0, 0, 0]] * 2, timeout=0.3)
        has_begun.wait()
"""


@pytest.mark.skipif(not machine.ALLOWS_THREADS, reason="only Linux compiles on several threads")
def test_the_process_does_not_stay_for_a_compile_that_timed_out():
    assert run_python(LATE_COMPILE) == ""


@pytest.mark.skipif(not machine.ALLOWS_THREADS, reason="only Linux compiles on several threads")
def test_ctrl_c_while_a_fork_waits_for_a_compile_leaves_no_lock_taken():
    script = """
        sys.unraisablehook = lambda unraisable: print(unraisable.exc_type.__name__, flush=True)
        signal.signal(signal.SIGINT, lambda *_: (may_end.set(), signal.default_int_handler(*_)))
        threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        child = os.fork()
        output = network.run([[0, 0, 0]] * 3)[0]
        if not child:
            os._exit(int(output[2, 2]))
        print(output[2], os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(LATE_COMPILE + script) == "KeyboardInterrupt\n[1. 2. 3.] 3"


def test_work_that_swallows_its_stop_is_stopped_again():
    def stubborn():
        with suppress(BaseException):
            while True:
                swallowed.clear()
        swallowed.append(True)
        end = time.monotonic() + PATIENCE
        while time.monotonic() < end:
            pass
        swallowed.clear()

    swallowed = []
    with pytest.raises(TimeoutError):
        deadlines.within(0.3, "", lambda: deadlines.aside(stubborn, is_abrupt=True, must_end=True))
    assert swallowed
