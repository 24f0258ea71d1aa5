"""Machine code in this process: what it may call, and that it leaves nothing behind."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import assert_matches, f16, f32, f64, random_inputs, single_op
from support.layers import conv
from support.processes import run_python

import nnkiln
from nnkiln.backends import elf
from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.codegen.llvm.isa import Isa


@pytest.fixture
def oldest_cpu(monkeypatch):
    """On x86-64 that is SSE2: no rounding, fused multiply-add or float16 instructions."""
    monkeypatch.setattr(machine, "host_features", frozenset)
    monkeypatch.setenv("NNKILN_ISA", "portable")
    machine._half_conversions.cache_clear()


def rounding_cases(dtype):
    """Every float16, the middle between each two, and the nearest numbers on both sides of those."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(dtype)
    middles = (halves + np.append(halves[1:], dtype(65536))) / 2
    sides = [np.nextafter(middles, dtype(towards)) for towards in (0, np.inf)]
    positive = np.concatenate([halves, middles, *sides, np.array([1e-42, 1e30, np.inf, np.nan], dtype)])
    return np.concatenate([positive, -positive])


@pytest.mark.usefixtures("oldest_cpu")
@pytest.mark.parametrize(("wide", "dtype"), [(f32, np.float32), (f64, np.float64)])
def test_float16_conversions_need_no_instruction(wide, dtype):
    halves, values = np.arange(1 << 16, dtype=np.uint16).view(np.float16), rounding_cases(dtype)
    for source, target, x in ((f16, wide, halves), (wide, f16, values)):
        model = single_op("CAST", [source(x.size)], target())
        actual, expected = (nnkiln.compile(model, backend, strict=True).run(x)[0] for backend in ("cpu", "reference"))
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


@pytest.mark.usefixtures("oldest_cpu")
@pytest.mark.parametrize("name", ["ROUND", "FLOOR", "CEIL", "FLOOR_MOD", "EXP", "SIN", "CONV_2D"])
def test_the_oldest_cpu_finds_its_library_functions(name):
    inputs = [f32(37, span=(-9, 9))] * (2 if name == "FLOOR_MOD" else 1)
    model = conv("hybrid", (1, 4, 4, 3), (5, 3, 3, 3)) if name == "CONV_2D" else single_op(name, inputs, f32())
    samples = random_inputs(model, np.random.default_rng(0))
    assert_matches(*(nnkiln.compile(model, backend, strict=True).run(*samples)[0] for backend in ("cpu", "reference")))


def calling(name):
    body = f"%y = call float @{name}(float %x, float %x, float %x)\nret float %y"
    return machine.emit_object(
        f"define float @f(float %x) {{\n{body}\n}}\ndeclare float @{name}(float, float, float)", Isa()
    )


@pytest.mark.linux
def test_a_function_of_the_c_library_is_found():
    assert elf.undefined_symbols(calling("fmaf")) == {"fmaf"}
    code = LoadedCode(calling("fmaf"))
    assert ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(code.address("f"))(3) == 12


def test_two_pieces_may_hold_the_same_kernel():
    """As cached ones do that two processes compiled at once."""
    pieces = tuple(
        machine.emit_object("\n".join(f"define i32 @k{k}() {{\nret i32 {k}\n}}" for k in pair), Isa())
        for pair in ((1, 2), (2, 3))
    )
    for code in map(LoadedCode, (pieces, elf.link(pieces) or pieces)):
        assert [ctypes.CFUNCTYPE(ctypes.c_int32)(code.address(f"k{k}"))() for k in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.linux
def test_a_function_that_no_library_has_is_an_error():
    with pytest.raises(nnkiln.BackendError, match="calls no_such_function, which"):
        LoadedCode(calling("no_such_function"))


@pytest.mark.parametrize("scheme", ["float", "int8 per channel", "hybrid"])
def test_both_loaders_give_the_same_bytes(monkeypatch, scheme):
    model = conv(scheme, (1, 7, 7, 5), (19, 3, 3, 5))
    samples = random_inputs(model, np.random.default_rng(0))
    [usual] = nnkiln.compile(model).run(*samples)
    monkeypatch.setattr(elf, "link", lambda *_: None)
    assert nnkiln.compile(model).run(*samples)[0].tobytes() == usual.tobytes()


@pytest.mark.linux
@pytest.mark.parametrize("load", [LoadedCode, machine.Engine])
def test_code_is_never_writable_and_its_pages_are_given_back(load):
    def permissions(address):
        for span, allowed, *_ in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
            if address in range(*(int(end, 16) for end in span.split("-"))):
                return allowed
        return ""

    code = load(machine.emit_object("define i32 @f() {\nret i32 7\n}", Isa()))
    address = code.address("f")
    assert (ctypes.CFUNCTYPE(ctypes.c_int32)(address)(), permissions(address)) == (7, "r-xp")
    del code
    assert "x" not in permissions(address)


def test_code_lives_as_long_as_its_last_network():
    net = nnkiln.compile(single_op("NEG", [f32(2)], f32()))
    code = weakref.ref(net._engine.prepare().whole.executable._code)
    twin = net.clone()
    del net
    gc.collect()
    assert twin.run([1, 2])[0].tolist() == [-1, -2]
    del twin
    gc.collect()
    assert code() is None


def test_threads_compile_and_drop_at_once():
    def negated(size):
        return nnkiln.compile(single_op("NEG", [f32(size)], f32())).run([1] * size)[0].sum()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(negated, range(1, 25))) == list(range(-1, -25, -1))


@pytest.mark.linux
@pytest.mark.slow
def test_calls_and_compiles_gain_no_memory():
    script = """
        import gc, itertools, numpy, nnkiln
        from pathlib import Path
        from support import const, f32, single_op

        def kilobytes_gained(action, count):
            readings = []
            for repeats in (count // 10, count):
                for _ in range(repeats):
                    action()
                gc.collect()
                readings.append(int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]))
            return readings[1] - readings[0]

        def network():
            return nnkiln.compile(single_op("ADD", [f32(4), const(float(next(numbers)))], f32()))

        numbers, x = itertools.count(), numpy.ones(4, "f")
        net = network()
        print(kilobytes_gained(lambda: net.run(x), 100_000), kilobytes_gained(lambda: network().run(x), 300))
    """
    # A compile has a thread of its own, to which glibc gives a further heap at some point. That is no leak.
    by_calls, by_compiles = map(int, run_python(script, MALLOC_ARENA_MAX="1").split())
    assert by_calls < 400  # 8 bytes a call would be 800
    assert by_compiles < 800  # one page of code each would be 1,200
