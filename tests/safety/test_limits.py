"""Small files that ask for too much, each tried in a child process with caps on memory and CPU time."""

import io
import struct
import zipfile
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from fuzz import runner
from nnapi.models import F32, Net, compiled, doubler, fails
from PIL import Image
from support import assert_matches, check, const, f32, i8, i16, i32, single_op, u8, variable
from support.extremes import branch, chain, composite, endless_loop, nested, wide
from support.flow import loop
from support.graphs import add_model, with_main
from support.layers import conv, transpose_conv, window
from support.processes import run_python

import nnkiln
from nnkiln import nnapi
from nnkiln.formats import serialize
from nnkiln.graph import Operator, limits, memory
from nnkiln.tools.inputs.images import open_image

HUGE = (1 << 31) - 1


def with_a_list(count, *slots):
    """A file with one long list of tables, which are all the same one. `slots` lead from that list up to the root."""
    builder = flatbuffers.Builder()
    builder.StartObject(0)
    table = builder.EndObject()
    for slot in slots:
        builder.Prep(4, 0)
        offsets = builder.Offset() + 4 * np.arange(count, 0, -1, dtype=np.uint32) - table
        items, count = builder.CreateNumpyVector(offsets), 1
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, items, 0)
        if slot == slots[-1]:
            builder.PrependUint32Slot(0, 3, 0)  # the version
        table = builder.EndObject()
    builder.Finish(table, b"TFL3")
    return bytes(builder.Output())


def with_a_file_of(size):
    """A model whose embedded file claims to unpack to `size` bytes."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", bytes(1000))
    contents = bytearray(stream.getvalue())
    struct.pack_into("<I", contents, contents.rindex(b"PK\1\2") + 24, size)
    return serialize(add_model()) + contents


def twice(g, x, callee):
    return composite(g, composite(g, x, callee), callee)


def cycle():
    return with_main(add_model(), operators=(Operator("ADD", (0, 2), (2,)),))


def call_once_with_an_input():
    model = endless_loop(at_start=True)
    first, *rest = model.subgraphs[0].operators
    return with_main(model, operators=(replace(first, inputs=(0,)), *rest))


REFUSED = {
    "rank is past the limit of 16": lambda: single_op("NEG", [f32(*[1] * 17)], f32()),
    "size is past the limit of 16 GiB": lambda: single_op("NEG", [f32(*[1 << 16] * 4)], f32()),
    "output of shape .* is past the limit of 16 GiB": lambda: single_op(
        "TILE", [f32(2, 2), const([1 << 30] * 2)], f32()
    ),
    r"shape \[2147483647, 2147483647\] is past": lambda: single_op("ADD", [f32(HUGE, 1), f32(HUGE)], f32()),
    "int32 cannot hold the sizes": lambda: single_op("SHAPE", [i8(HUGE + 1)], i32()),
    "250,001 operators, which is past the limit": lambda: with_a_list(limits.MAX_OPERATORS + 1, 3, 2),
    "1,000,001 tensors, which is past the limit": lambda: with_a_list(limits.MAX_LIST_ITEMS + 1, 0, 2),
    "nested past the limit of 64": lambda: nested(composite, 65),
    "unfold past the limit of 250,000": lambda: nested(twice, 60),
    "calls unfold past the limit": lambda: nested(branch, 60),
    "call each other without end": lambda: nested(lambda g, x, _: composite(g, x, 0), 2),
    "read before anything gives it a value": cycle,
    "1 input.s. but takes 0": call_once_with_an_input,
    "still running after 0.05 s": lambda: endless_loop(at_start=True),
    "not enough memory .* `ulimit -v` leaves": lambda: single_op("RANGE", [const(0), const(1 << 30), const(1)], i32()),
}


def under_caps(action):
    tally = runner.run(lambda _: action() or "passed", [0])
    assert tally.outcomes == {"passed": 1}, tally.reports


# The child only computes, so it needs no lock that another test's threads may hold.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_past_a_limit_is_refused_by_name(message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_INITIALIZATION_SECONDS", 0.05)

    def action():
        with pytest.raises(nnkiln.Error, match=message):
            nnkiln.compile(REFUSED[message](), threads=1)

    nnkiln.compile(add_model(), threads=1)  # so that the child has no compiler to import
    under_caps(action)


def test_an_embedded_file_past_the_limit_is_not_unpacked():
    files = nnkiln.load(with_a_file_of(limits.MAX_EMBEDDED_BYTES + 1)).files
    with pytest.raises(nnkiln.ModelError, match="unpacks past the limit of 1 GiB"):
        files["labels.txt"]


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_an_image_past_the_limit_is_refused_before_it_is_decoded(side, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None if side == 12_000 else Image.MAX_IMAGE_PIXELS)
    with pytest.raises(nnkiln.InputError, match="past the limit of 134,217,728 pixels"):
        open_image(io.BytesIO(f"P5 {side} {side} 255 ".encode()))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (single_op("ABS", [i8(1 << 16, 1 << 15, scale=1)], i8(scale=1)), "a tensor of 2,147,483,648 elements, past"),
        (conv("int8", (1, 46340, 46340, 1), (1, 3, 3, 1)), r"a buffer of 2,147,5\S+ elements, past"),  # with its halo
        (
            transpose_conv("float", (1, 2, 1, 1), (1, 1, 1, 1), (600, 2), window("SAME", (300, 300), None)),
            "no kernel",
        ),
    ],
)
def test_what_is_too_large_for_generated_code_falls_back(model, reason, monkeypatch):
    monkeypatch.setattr(memory, "room", tuple)
    with pytest.warns(nnkiln.FallbackWarning, match=reason):
        assert nnkiln.compile(model).placement[0].backend == "reference"
    with pytest.raises(nnkiln.UnsupportedError, match=reason):
        nnkiln.compile(model, strict=True)


@pytest.mark.parametrize(
    "model",
    [
        wide("ADD_N", 600),
        chain(lambda g, x: g.apply("MUL", x, g.apply("SIGN", x)), 100),
        nested(composite, limits.MAX_SUBGRAPH_NESTING),
        nested(lambda g, x, callee: loop(g, [x], 63, callee), 62),
        single_op("SUM", [f32(*[2] * 8, *[1] * (limits.MAX_RANK - 8)), const([0, 2, 15])], f32()),
        conv("float", (1, 4, 4, 8), (8, 3, 3, 8), window(dilation=(32767, 32767))),
    ],
    ids=["wide", "long", "calls", "loops", "rank", "dilation"],
)
def test_a_model_at_the_limits_runs(model):
    main = model.subgraphs[0]
    x = np.ones(main.tensors[main.inputs[0]].shape, np.float32)
    assert_matches(nnkiln.compile(model, strict=True).run(x)[0], nnkiln.compile(model, "reference").run(x)[0])


def test_a_variable_starts_from_the_low_byte_of_a_zero_point_out_of_range():
    state = variable(i8(2, scale=1, zero_point=-129))
    assert check(single_op("RESHAPE", [state, const([2])], i8(scale=1)), expected=[[127, 127]])


def test_a_rescale_factor_may_round_to_zero():
    operands = [i16(300, scale=1e9), i16(300, scale=2**-15)]
    check(single_op("SUB", operands, i16(scale=2**-12), pot_scale_int16=False), [[0] * 300] * 2, expected=[[0] * 300])


def test_a_binary_search_of_the_longest_table_compiles(monkeypatch):
    monkeypatch.setattr(memory, "room", tuple)
    model = single_op("HASHTABLE_LOOKUP", [i32(1), i32(HUGE), i8(HUGE)], [i8(), u8()])
    assert nnkiln.compile(model, strict=True).placement[0].backend == "cpu"


def test_replacing_a_models_file_does_its_network_no_harm(tmp_path, backend):
    path = tmp_path / "model.tflite"
    nnkiln.save(add_model(), path)
    net = nnkiln.compile(path, backend)
    with path.open("r+b") as stream:  # in place, which is what would reach a mapping
        stream.write(bytes(path.stat().st_size))
        stream.truncate(0)
    assert net.run(np.zeros((2, 3), np.float32))[0].tolist() == [[1, 2, 3]] * 2  # a new size, so it compiles again


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_timeout_must_be_a_time(timeout):
    with pytest.raises(nnkiln.InputError, match="number of seconds"):
        nnkiln.compile(add_model(), "reference").run([[1, 2, 3]], timeout=timeout)


@pytest.mark.slow
def test_ctrl_c_ends_an_endless_loop_and_the_network_still_works():
    script = """
        import signal, threading
        import numpy as np, nnkiln
        from support.extremes import endless_loop

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        for backend in ("cpu", "reference"):
            net = nnkiln.compile(endless_loop(), backend, strict=True)
            for timeout in (None, 1000):
                try:
                    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
                    net.run(np.ones(1, np.float32), timeout=timeout)
                except KeyboardInterrupt:
                    print(net.run(np.zeros(1, np.float32))[0].item())
    """
    assert run_python(script).split() == ["0.0"] * 4


def test_nnapi_gives_a_result_code_for_a_size_that_overflows_or_does_not_fit():
    net = Net()
    resized = net.finish(net.op("RESIZE_BILINEAR", [net.input(F32, 1, 2, 2, 1), 3e38, 1.0], F32))
    with fails("OP_FAILED", "the output's size"):
        compiled(resized).run(np.zeros((1, 2, 2, 1), np.float32))

    description = nnapi.MemoryDesc()
    description.add_input_role(compiled(doubler(0)), 0)
    description.set_dimensions([(1 << 30) - 1])
    description.finish()

    def allocate():
        with fails("OUT_OF_MEMORY"):
            nnapi.Memory.from_desc(description)

    under_caps(allocate)
