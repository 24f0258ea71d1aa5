"""One program on the device for every size."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches, boolean, const, f32, i32, i64, model_of, open_operators, opencl, single_op, weights
from support.flow import counted_loop, floats, graph, ints
from support.layers import fully_connected
from support.open_networks import PICTURES, SENTENCES, attention, check_sizes, mobile
from support.open_operators import CASES, H, in_a_file
from support.recurrent import Cell, lstm
from support.sizes import general_network

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, obstacles, tiled
from nnkiln.backends.opencl.kernels.tiles import Tile
from nnkiln.backends.opencl.memory import DeviceArray
from nnkiln.compiler import ir
from nnkiln.formats import serialize
from nnkiln.graph import DType
from nnkiln.graph.sizes import Scope

NEEDING_DOUBLES = {"RFFT2D"}


@pytest.fixture
def small_gpu(monkeypatch):
    """Without float64."""
    opencl.pretend(monkeypatch, lambda device: opencl.as_gpu(opencl.without("cl_khr_fp64")(device)))


@pytest.mark.parametrize("name", [name for name in CASES if name not in NEEDING_DOUBLES])
def test_one_program_serves_every_size_of_an_operator(name, small_gpu, built):
    inputs, build = CASES[name]
    open_operators.check_sizes(model_of(graph(list(map(in_a_file, inputs)), build)), inputs, "opencl")
    assert len(built) == 1
    assert "double" not in built[0].replace("cl_khr_fp64", "")


@pytest.mark.parametrize("scheme", ["float", "int8 per channel"])
def test_new_batches_and_pictures_build_nothing(scheme, built):
    net = nnkiln.compile(model := mobile(scheme), "opencl", strict=True)
    check_sizes(net, model, [*PICTURES, *((batch, 3, 3) for batch in (2, 7, 32, 33, 256))])
    assert len(built) == 2


@pytest.mark.parametrize("scheme", ["float", "int8"])
def test_attention_starts_with_its_only_program(scheme, built):
    net = nnkiln.compile(model := attention(scheme), "opencl", strict=True)
    check_sizes(net, model, SENTENCES)
    assert len(built) == 1


def test_an_lstm_takes_every_length(built):
    main = lstm(Cell("int8"), 4, time_major=False).subgraphs[0]
    sequence = main.tensors[0].with_shape((2, H, 3))
    stated = replace(in_a_file(sequence), shape_signature=(-1, -1, 3))
    open_operators.check_sizes(model_of(replace(main, tensors=(stated, *main.tensors[1:]))), [sequence], "opencl")
    assert len(built) == 1


@pytest.mark.parametrize(("scheme", "exact_is_cached"), [("float", False), ("int8 per channel", True)])
def test_all_sizes_share_the_weights_on_the_device(scheme, exact_is_cached, monkeypatch, disk_cache):
    model, uploads, write = mobile(scheme), [], DeviceArray.write
    if exact_is_cached:
        nnkiln.compile(model, "opencl")
    monkeypatch.setattr(DeviceArray, "write", lambda held, array: uploads.append(array.nbytes) or write(held, array))
    net = nnkiln.compile(model, "opencl")
    first, uploads[:] = list(uploads), []
    check_sizes(net, model, PICTURES[:3])
    assert max(first) >= 144 * 96
    assert sum(uploads) <= first[0]  # the small constants, of which each program may have its own


def test_a_batch_that_the_device_cannot_hold_is_refused_and_others_go_on(monkeypatch):
    opencl.pretend(monkeypatch, lambda device: replace(device, buffer_bytes=1 << 16))
    net = nnkiln.compile(single_op("NEG", [f32(1, 100, shape_signature=(-1, -1))], f32()), "opencl")
    with pytest.raises(nnkiln.BackendError, match=r"too little memory .* 800,000 of activations"):
        net.run(np.ones((1000, 100), np.float32))
    assert net.run(np.ones((3, 100), np.float32))[0].sum() == -300


def test_a_profile_has_only_the_tile_that_ran(monkeypatch, small_gpu):
    def by_rows(problems, device):
        return {problem: Tile(1 if problem.rows < 100 else 2, 4, 4, 2) for problem in problems}

    monkeypatch.setattr(tiled, "choose_tiles", by_rows)
    net = general_network(serialize(fully_connected("float", (1, 9, 8), (12, 8))), backend="opencl")
    for batch, rows in ((2, 1), (100, 2), (3, 1)):
        kernel, _ = net.profile(np.ones((batch, 9, 8), np.float32), runs=1).rows
        assert (kernel.kernel, kernel.multiply_adds) == (f"contraction_{Tile(rows, 4, 4, 2)}", batch * 9 * 8 * 12)


def test_a_warm_start_has_the_general_program_too(built, disk_cache):
    for sizes in (SENTENCES[:2], SENTENCES[2:4]):
        check_sizes(nnkiln.compile(model := attention("float"), "opencl"), model, sizes)
    assert list(map(type, built)) == [str, bytes]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_of_any_length_does_not_drift(axis, small_gpu):
    """Along the first axis, each work-item has a whole sum to itself."""
    net = nnkiln.compile(
        single_op("MEAN", [f32(9999, 9999), const([axis])], f32()), "opencl", shapes={"input_0": (2, 2)}
    )
    x = np.moveaxis(np.full((1_000_000, 3), 0.1, np.float32), 0, axis).copy()
    np.moveaxis(x, axis, 0)[5, 1:] = -np.inf, np.nan
    np.testing.assert_allclose(net.run(x)[0], [0.1, -np.inf, np.nan], 1e-6)


def test_division_by_a_size_is_exact():
    def build(b, x, y):
        length = b.apply("SHAPE", y, like=i32(), out_type=DType.INT32)
        return [b.apply(name, b.apply("MAXIMUM", x, ints(b, 0)), length) for name in ("FLOOR_DIV", "FLOOR_MOD")]

    net = nnkiln.compile(model_of(graph([i32(9), boolean(8)], build)), "opencl", strict=True)
    for divisor in (1, 2, 3, 7, 641, 65_536, 65_537, 1_000_003):
        last = (2**31 - 1) // divisor * divisor
        x = np.int32([0, 1, divisor - 1, divisor, divisor + 1, 2**30, last - 1, last, 2**31 - 1])
        np.testing.assert_array_equal(net.run(x, np.zeros(divisor, bool)), np.divmod(x, divisor))


def test_a_size_may_pass_32_bits():
    scope, compiler, result = Scope(), OpenClBackend(), np.array(0, np.int64)
    scope.symbol(3, typical=3)
    output = ir.View.dense(ir.Buffer(DType.INT64, 1, ir.Role.OUTPUT), ())
    kernel = ir.Map.of(output, lambda: ir.const(scope.arguments[0] * (-3 << 29), ir.Type.I64))
    executable = compiler.load(compiler.compile(ir.Program((kernel,), (), (output.buffer,))))
    for size in (1, 2, 5, 1000):
        executable.at([size])((result,))
        assert result == size * (-3 << 29)


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
def test_a_serial_operator_goes_to_the_cpu_only_where_it_is_long(monkeypatch, built):
    monkeypatch.setattr(obstacles, "MOST_SERIAL_STATEMENTS", 5000)
    net = nnkiln.compile(single_op("TOPK_V2", [f32(1, shape_signature=(-1,)), const(1)], [f32(), i32()]), "opencl")
    for length, backend in ((7, "opencl"), (9000, "cpu"), (9001, "cpu"), (9, "opencl")):
        x = np.arange(length, dtype=np.float32)
        assert net.run(x)[1] == length - 1
        assert net.profile(x, runs=1).rows[0].backend == backend


def test_heavy_work_at_a_count_that_data_gives_stays_on_the_device(built):
    matrix = weights(f32(512, 512))

    def build(b, scores, rows):
        chosen = b.apply("WHERE", b.apply("GREATER", scores, floats(b, 0), like=boolean()), like=i64(1, 1))
        return b.apply("FULLY_CONNECTED", b.apply("GATHER_ND", rows, chosen), b.add(matrix), None)

    net, rows = nnkiln.compile(model_of(graph([f32(70), f32(70, 512)], build)), "opencl"), np.eye(70, 512, dtype="f")
    for count in (5, 1, 33, 70):
        assert_matches(net.run(np.float32(np.arange(70) < count), rows)[0], matrix.value.T[:count])
    assert ({place.backend for place in net.placement}, len(built)) == ({"opencl"}, 2)


def test_a_loop_whose_tensor_grows_builds_nothing_for_further_rounds(built):
    model = counted_loop([f32(1, shape_signature=(-1,))], lambda b, i, x: [b.apply("CONCATENATION", x, x, axis=0)])
    net, one = nnkiln.compile(model, "opencl", strict=True), np.ones(1, np.float32)
    net.run(np.int32(2), one)
    built.clear()
    assert [net.run(np.int32(rounds), one)[0].sum() for rounds in (7, 3)] == [128, 8]
    assert not built
