"""Whole programs: state, control flow, failures, linking, and that the harness itself can tell a fault."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import boolean, const, f32, i8, i32, model_of, random_inputs, single_op
from support.firmware import check_exported, installed
from support.flow import accumulator, counted_loop, floats, graph, ints
from support.layers import conv, fully_connected
from support.recurrent import Cell, lstm

import nnkiln
from nnkiln.export import export_model
from nnkiln.export.boards import board_for
from nnkiln.export.emulation import emulate
from nnkiln.export.verification import verify

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("target", ["cortex-m4", "c"])


@BOTH
def test_state_starts_from_the_model_s_values_and_carries_on(target):
    check_exported(accumulator(), target, signature="add")


@pytest.mark.parametrize("kind", ["float", "integer", "int8"])
def test_a_longer_sequence_takes_only_the_room_of_its_input_and_output(kind):
    short, long = (lstm(Cell(kind, batch=2, cells=8), steps, time_major=False) for steps in (4, 44))
    package = check_exported(long, "cortex-m55")
    step_bytes = 2 * (3 + 8) * (1 if kind == "integer" else 4)
    assert package.arena_bytes <= export_model(short, "cortex-m55").arena_bytes + 40 * step_bytes + 16


def test_a_model_that_outgrows_the_emulated_board_is_told_so():
    with pytest.raises(nnkiln.BackendError, match="bytes more than the emulated board has"):
        check_exported(single_op("ABS", [f32(1500, 1500)], f32()), "cortex-m4")


@BOTH
def test_loops_and_branches(target):
    def step(b, i, x):
        is_early = b.apply("LESS", i, ints(b, 2), like=boolean())
        return b.apply_many("IF", [is_early, x], [f32(5)], then_subgraph_index=3, else_subgraph_index=4)

    shifted = graph([f32(5)], lambda b, x: b.apply("ADD", b.apply("REVERSE_V2", x, ints(b, [0])), floats(b, 1)))
    model = model_of(*counted_loop([f32(5)], step).subgraphs, shifted, graph([f32(5)], lambda b, x: b.apply("NEG", x)))
    check_exported(model, target, [[np.array(count, np.int32), np.arange(5, dtype=np.float32)] for count in (5, 0, 1)])


@BOTH
def test_outputs_that_are_inputs_constants_or_each_other(target):
    def build(b, x, unused, empty):
        doubled = b.apply("ADD", x, x)
        return [x, floats(b, [1, np.inf]), doubled, doubled, b.apply("TRANSPOSE", doubled, ints(b, [1, 0])), empty]

    check_exported(model_of(graph([f32(2, 3), i32(4), f32(0)], build)), target)


@BOTH
def test_bad_data_gives_a_status_that_the_header_explains(target):
    package = export_model(single_op("GATHER", [f32(4), i32(1)], f32()), target)
    inputs = [[np.arange(4, dtype=np.float32), np.array([index], np.int32)] for index in (2**30, 3)]
    for bad, good in emulate(package, installed(package.target), inputs):
        assert (bad.status, good.status, good.outputs[0].tolist()) == (1, 0, [3])
    assert re.search(r'1  "GATHER \(operator 0\): .*range', package.files["model.h"].decode())


@pytest.mark.parametrize("float_abi", ["softfp", "hard"])
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m7", "cortex-m33", "cortex-m55"])
def test_one_library_links_with_either_float_abi(target, float_abi):
    check_exported(fully_connected("hybrid", (1, 8), (3, 8)), target, float_abi=float_abi)


@pytest.mark.parametrize("target", ["cortex-m4", "c"])
def test_two_models_link_into_one_program_without_a_warning(target, tmp_path):
    packages = [export_model(conv(s, (1, 4, 4, 2), (3, 3, 3, 2)), target, prefix=f"{s}_net") for s in ("int8", "float")]
    board = installed(packages[0].target)
    code = [package.write(tmp_path)[0][0].name for package in packages]
    (tmp_path / "main.c").write_text(
        '#include "int8_net.h"\n#include "float_net.h"\n'
        "static int64_t arena[(INT8_NET_ARENA_BYTES + FLOAT_NET_ARENA_BYTES) / 8];\n"
        "int main(void) { return int8_net_run(arena) + float_net_run(arena); }\n"
    )
    for name, text in board.files.items():
        (tmp_path / name).write_text(text)
    strict = ("-O2", "-Wconversion", "-Wshadow", "-Wcast-align=strict", "-Wdouble-promotion", "-Wmissing-prototypes")
    done = subprocess.run(
        [*board.compiler, *strict, "main.c", *code, *board.libraries], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_tensor_compared_with_itself_gives_c_without_a_warning():
    def build(g, x):
        return [g.apply("MAXIMUM", x, x), *(g.apply(name, x, x, like=boolean()) for name in ("LESS", "EQUAL"))]

    check_exported(model_of(graph([i32(5)], build)), "c")


def test_names_from_a_model_stay_text():
    name = '*/ #error "\\\n??/ %s é'
    package = check_exported(single_op("ABS", [f32(2, name=name)], f32(name=name * 2)), "c")
    assert all(contents.isascii() and b"#error" not in contents for contents in package.files.values())


def edited(package, name, old, new):
    assert old in package.files[name]
    return replace(package, files=package.files | {name: package.files[name].replace(old, new)})


def test_the_guard_catches_a_stack_that_is_too_small():
    model = conv("int8", (1, 6, 6, 4), (8, 3, 3, 4))
    package = export_model(model, "cortex-m4")
    stated = package.firmware.stack_bytes
    cramped = edited(package, "model.h", b"STACK_BYTES %d" % stated, b"STACK_BYTES %d" % (stated - 16))
    with pytest.raises(nnkiln.ExecutionError, match="more stack than it states"):
        emulate(cramped, installed(package.target), [random_inputs(model, np.random.default_rng(0))])


@pytest.mark.parametrize("place", [b"-1", b"MODEL_ARENA_BYTES"])
def test_the_guards_catch_a_write_outside_the_arena(place):
    package = export_model(single_op("NEG", [f32(9)], f32()), "c")
    stray = edited(package, "model.c", b"(void)bytes;", b"bytes[%s] = 0;" % place)
    for board, complaint in (
        (installed(package.target), "Sanitizer"),
        (board_for(package.target), "outside its arena"),
    ):
        with pytest.raises(nnkiln.ExecutionError, match=complaint):
            emulate(
                edited(stray, "model_example.c", b"model_init(arena);", b"return 0;"), board, [[np.ones(9, np.float32)]]
            )


def test_overwritten_inputs_are_caught_where_they_should_be_kept():
    package = replace(export_model(single_op("NEG", [f32(9)], f32()), "cortex-m4"), keeps_inputs=True)
    with pytest.raises(nnkiln.ExecutionError, match="changed an input"):
        emulate(package, installed(package.target), [[np.ones(9, np.float32)]])


@pytest.mark.parametrize(("like", "first", "second"), [(i8(3, scale=1), 5, 6), (f32(3), 5, 5.01), (f32(3), 5, np.nan)])
def test_verifying_tells_one_model_from_another(like, first, second):
    ours, theirs = (single_op("ADD", [like, const([0, 0, value], like=like)], like) for value in (first, second))
    package = export_model(ours, "cortex-m4")
    with pytest.raises(nnkiln.ExecutionError, match="differs from the host's in 1 of 3 elements"):
        verify(package, theirs, [[np.ones(3, like.dtype.numpy)]], board=installed(package.target))


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m33", "cortex-m55", "rv32"])
def test_the_count_of_instructions_is_that_of_qemu_s_trace(target, tmp_path):
    model, trace = fully_connected("int8", (4, 128), (64, 128)), tmp_path / "trace"
    package = export_model(model, target)
    board = installed(package.target)
    one_by_one = ("-singlestep",) if b"-singlestep" in subprocess.check_output([board.emulator[0], "-help"]) else ()
    tracing = (*(one_by_one or ("-accel", "tcg,one-insn-per-tb=on")), "-d", "exec,nochain", "-D", str(trace))
    board = replace(board, emulator=(board.emulator[0], *tracing, *board.emulator[1:]))
    (first,), _ = emulate(package, board, [random_inputs(model, np.random.default_rng(0))])
    traced = len(re.findall(rb" (?:model_run|convolution_0|routine_0)$", trace.read_bytes(), re.MULTILINE))
    # The example and both passes are traced. The clock ticks every 50 instructions at most, and the call is counted.
    assert first.instructions == pytest.approx(traced / 3, abs=120)


# Written against release 0.1's header, with every name that its manual gave.
INTERFACE_1 = """#include "old.h"
#if OLD_INTERFACE_VERSION != 1 || OLD_INPUT_COUNT != 1 || OLD_OUTPUT_COUNT != 1 || OLD_INPUT0_RANK != 4
#error
#endif
static unsigned char arena[OLD_ARENA_BYTES] __attribute__((aligned(OLD_ARENA_ALIGNMENT)));
static const int shape[OLD_OUTPUT0_RANK] = OLD_OUTPUT0_SHAPE;
static const signed char expected[OLD_OUTPUT0_ELEMENTS] = {%s};

int main(void) {
  int (*const init)(void *) = old_init, (*const run)(void *) = old_run, i;
  old_input0_t *input = old_input0(arena);
  const old_output0_t *output = old_output0(arena);
  if (init(arena) || (unsigned char *)input != arena + OLD_INPUT0_OFFSET || sizeof OLD_INPUT0_NAME < 1) return 10;
  for (i = 0; i < OLD_INPUT0_BYTES; ++i) input[i] = (old_input0_t)(i %% 100 + OLD_INPUT0_ZERO_POINT);
  if (run(arena) || shape[3] != 8 || OLD_OUTPUT0_SCALE <= 0 || OLD_OUTPUT0_ZERO_POINT != 11) return 11;
  for (i = 0; i < OLD_OUTPUT0_BYTES; ++i)
    if (output[i] != expected[i]) return 12;
  return 0;
}
"""


@pytest.mark.parametrize(("target", "goal"), [("cortex-m4", None), ("cortex-m0plus", 0), ("c", 0)])
def test_a_program_for_interface_1_builds_and_runs(target, goal, tmp_path):
    model = conv("int8", (1, 12, 6, 4), (8, 3, 3, 4))
    package = export_model(model, target, prefix="old", ram_bytes=goal)
    board, code = installed(package.target), package.write(tmp_path)[0][0]
    (y,) = nnkiln.compile(model, "reference").run((np.arange(288) % 100 - 7).astype(np.int8).reshape(1, 12, 6, 4))
    for name, text in (board.files | {"main.c": INTERFACE_1 % str(y.ravel().tolist())[1:-1]}).items():
        (tmp_path / name).write_text(text)
    start = [Path(nnkiln.__file__).parent / "export/harness/bare_metal.c"] if board.emulator else []
    words = *board.compiler, "-DUSES_COPROCESSOR=0", "main.c", *start, code, *board.libraries, "-o", "program"
    subprocess.run(words, cwd=tmp_path, check=True)
    assert subprocess.run([*board.emulator, "./program"], cwd=tmp_path, stdin=subprocess.DEVNULL).returncode == 0
