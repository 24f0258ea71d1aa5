"""What `compile` and `run` take and give."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import boolean, check, f32, i8, i32, model_of, single_op, string
from support.flow import floats, graph

import nnkiln
from nnkiln.formats import serialize

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = A[::-1, ::-1] * 3


def sum_and_difference():
    inputs = [f32(2, 3, name="a"), f32(2, 3, name="b")]
    return model_of(graph(inputs, lambda g, a, b: [g.apply("ADD", a, b), g.apply("SUB", a, b)]))


@pytest.fixture
def net(backend):
    return nnkiln.compile(sum_and_difference(), backend)


def test_compile_takes_a_model_a_path_or_bytes(tmp_path, backend):
    model = sum_and_difference()
    nnkiln.save(model, tmp_path / "m.circle")
    for source in (model, tmp_path / "m.circle", str(tmp_path / "m.circle"), serialize(model)):
        assert_array_equal(nnkiln.compile(source, backend).run(A, B), [A + B, A - B])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "tpu"}, "no back end 'tpu'; choose 'cpu'"),
        ({"threads": 0}, "positive integer"),
        ({"threads": "2"}, "positive integer"),
        ({"signature": "x"}, "no signature 'x'; it has none"),
    ],
)
def test_compile_refuses_bad_arguments(arguments, message):
    with pytest.raises(nnkiln.InputError, match=message):
        nnkiln.compile(sum_and_difference(), **{"backend": "reference"} | arguments)


def test_inputs_and_outputs_are_described(backend):
    net = nnkiln.compile(single_op("DEQUANTIZE", [i8(1, 4, scale=0.5, zero_point=3, name="q")], f32(name="x")), backend)
    (q,), (x,) = net.inputs, net.outputs
    assert (q.name, q.shape, q.dtype, q.quantization.scale, q.quantization.zero_point) == ("q", (1, 4), np.int8, 0.5, 3)
    assert (x.name, x.shape, x.dtype, x.quantization) == ("x", (1, 4), np.float32, None)
    assert [(place.op, place.backend) for place in net.placement] == [("DEQUANTIZE", backend)]
    assert repr(net) == "<nnkiln.Network: 'q' int8[1, 4] -> 'x' float32[1, 4]>"


def test_inputs_go_by_position_name_or_dict(net):
    for outputs in (
        net.run(A, B),
        net.run(b=B, a=A),
        net.run(A, b=B),
        net.run({"b": B, "a": A}),
        net.run(A.tolist(), B),
    ):
        assert_array_equal(outputs, [A + B, A - B])


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((A,), {}, r"input 'b' is missing; the model takes 2 input\(s\): 'a' float32\[2, 3\], 'b'"),
        ((A, B, B), {}, "but 3 were given"),
        ((A,), {"c": B}, "no input 'c'"),
        ((A, B), {"a": A}, "'a' was given twice"),
        ((A, B.astype(np.float64)), {}, r"input 'b' must be float32\[2, 3\], but it is float64\[2, 3\]"),
        ((A, B.astype(">f4")), {}, "but it is >f4"),
        ((A.ravel(), B), {}, r"input 'a' must be float32\[2, 3\], but it is float32\[6\]"),
        ((A.T, B), {}, r"input 'a' is float32\[3, 2\] where the model has float32\[2, 3\].*ADD \(operator 0\)"),
        ((A, None), {}, "input 'b' must be"),
        ((A, "text"), {}, "input 'b' must be"),
        ((A, [[1], [2, 3]]), {}, "input 'b' must be"),
    ],
)
def test_wrong_inputs_are_named(net, inputs, named, message):
    with pytest.raises(nnkiln.InputError, match=message):
        net.run(*inputs, **named)
    assert_array_equal(net.run(A, B)[0], A + B)


def test_python_numbers_are_taken_only_if_they_fit(backend):
    net = nnkiln.compile(single_op("NEG", [i32()], i32()), backend)
    assert net.run(7)[0] == -7
    for number in (1.5, 1 << 31, 1 << 70, True, np.int64(7)):
        with pytest.raises(nnkiln.InputError, match="must be int32"):
            net.run(number)


def test_strings_come_as_text_or_bytes():
    net = nnkiln.compile(single_op("EQUAL", [string(2), string(2)], boolean()), "reference")
    assert net.run(np.array(["é", "b"]), ["é".encode(), b"b\0"])[0].tolist() == [True, False]
    with pytest.raises(nnkiln.InputError, match="not all str or bytes"):
        net.run([1, 2], ["a", "b"])


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def strided(array):
    return np.repeat(array, 2, axis=1)[:, ::2]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize("odd", [unaligned, strided, np.asfortranarray, read_only, np.ma.array, memoryview])
def test_inputs_may_lie_anyhow(net, odd):
    assert_array_equal(net.run(odd(A), odd(B)), [A + B, A - B])


@pytest.mark.parametrize("odd", [np.copy, unaligned, strided, np.asfortranarray])
def test_out_is_filled_and_returned(net, odd):
    out = [odd(np.zeros_like(A)), odd(np.zeros_like(A))]
    assert [id(array) for array in net.run(A, B, out=out)] == list(map(id, out))
    assert_array_equal(out, [A + B, A - B])


def test_out_may_overlap_inputs(net):
    a, b = A.copy(), B.copy()
    assert_array_equal(net.run(a, b, out=[a, b]), [A + B, A - B])
    room = np.concatenate([A.ravel(), np.zeros(2, np.float32)])
    outputs = net.run(room[:6].reshape(2, 3), B, out=[room[2:].reshape(2, 3), np.empty_like(A)])
    assert_array_equal(outputs, [A + B, A - B])
    owner = A.copy()
    assert_array_equal(net.run(owner[:], B, out=[owner, np.empty_like(A)]), [A + B, A - B])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([A.copy()], "list of 2"),
        (7, "list of 2"),
        ([A.copy(), A.tolist()], r"out\[1\] must be a writeable"),
        ([read_only(A), A.copy()], r"out\[0\] must be a writeable"),
        ([A.copy(), A.ravel().copy()], r"out\[1\] must be float32\[2, 3\], for the output .* but it is float32\[6\]"),
        ([A.astype(np.int32), A.copy()], r"but it is int32\[2, 3\]"),
        ([A.copy()] * 2, "overlap"),
    ],
)
def test_wrong_out_is_refused(net, out, message):
    with pytest.raises(nnkiln.InputError, match=message):
        net.run(A, B, out=out)


def test_outputs_are_always_new_arrays(backend):
    def build(g, x, unused):
        negated = g.apply("NEG", x)
        return [x, negated, negated, floats(g, A), g.apply("RESHAPE", x, new_shape=(2, 3))]

    model = model_of(graph([f32(2, 3), f32(1)], build))
    net = nnkiln.compile(model, backend, strict=True)
    for _ in range(2):
        x = A.copy()
        outputs = net.run(x, [0])
        assert_array_equal(outputs, [A, -A, -A, A, A])
        for step, output in enumerate(outputs, 1):
            output += step
        assert_array_equal([x, *outputs], [A, A + 1, 2 - A, 3 - A, A + 4, A + 5])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3,)])
def test_scalars_empty_tensors_and_no_operators(shape):
    check(model_of(graph([f32(*shape)], lambda g, x: x)), expected=lambda x: x)
    check(
        model_of(graph([f32(*shape)], lambda g, x: g.apply("ADD", g.apply("NEG", x), floats(g, 1)))),
        expected=lambda x: [1 - x],
    )


def test_one_compiled_region_is_called_directly(monkeypatch):
    net = nnkiln.compile(sum_and_difference())
    monkeypatch.setattr(net._engine, "run", None)
    assert_array_equal(net.run(A, B.copy(), out=net.run(A, A)), [A + B, A - B])


def test_unused_inputs_and_uncomputed_outputs_are_called_directly(monkeypatch):
    def build(b, unused, x, passed):
        negated = b.apply("NEG", x)
        return floats(b, [7]), negated, passed, negated

    net = nnkiln.compile(model_of(graph([f32(2, 3)] * 3, build)), threads=1)
    with pytest.raises(nnkiln.InputError, match="input_0"):
        net.run(A.astype(np.int32), A, B)
    monkeypatch.setattr(net._engine, "run", None)
    for _ in range(2):
        for output, wanted in zip(net.run(A * 0, A, B), [[7], -A, B, -A], strict=True):
            assert_array_equal(output, wanted)
            assert not np.shares_memory(output, B)
            output += 1


def test_threads_share_a_network_across_sizes(backend):
    net = nnkiln.compile(sum_and_difference(), backend)

    def work(worker):
        for step in range(30):
            x = np.full((1 + (worker + step) % 3, 3), worker, np.float32)
            assert_array_equal(net.run(x, x + step), [2 * x + step, np.full_like(x, -step)])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_importing_nnkiln_loads_no_dependency():
    program = "import sys, nnkiln; assert not {'numpy', 'llvmlite', 'flatbuffers'} & sys.modules.keys()"
    program += "; nnkiln.load, nnkiln.compile; assert 'nnkiln.transform.litert' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert all(getattr(nnkiln, name) for name in dir(nnkiln))
    assert not hasattr(nnkiln, "validate")


def test_a_dropped_network_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        net = nnkiln.compile(sum_and_difference())
        net.run(A, B)
        executable = weakref.ref(net._engine.prepare().whole.executable)
        del net
        assert executable() is None
    finally:
        gc.enable()


def test_only_an_input_without_any_shape_takes_any_rank():
    unranked = nnkiln.compile(single_op("NEG", [f32(has_rank=False)], f32()), "reference")
    assert_array_equal(unranked.run(A)[0], -A)
    from_an_old_file = nnkiln.compile(single_op("NEG", [f32(6, has_rank=False)], f32()), "reference")
    with pytest.raises(nnkiln.InputError, match=r"must be float32\[6\]"):
        from_an_old_file.run(A)
