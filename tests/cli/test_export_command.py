import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import boolean, f32, i64, model_of, single_op, string
from support.firmware import installed
from support.flow import graph
from support.layers import conv
from support.needs import require_programs

from nnkiln.backends.firmware.targets import TARGETS


@pytest.fixture
def model():
    return conv("int8", (1, 8, 8, 4), (8, 3, 3, 4))


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "wasm32"])
def test_exporting_needs_no_tools(command, model, target, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = command("export", model, "--target", target, "-o", "a/b", "--prefix", "wake", "--json").json
    code = "wake.c" if target == "c" else "libwake.a"
    assert sorted(path.name for path in (tmp_path / "a/b").iterdir()) == sorted([code, "wake.h", "wake_example.c"])
    header = (tmp_path / "a/b/wake.h").read_text()
    assert f"#define WAKE_ARENA_BYTES {result['arena_bytes']}\n" in header
    assert f"#define WAKE_OUTPUT0_OFFSET {result['outputs'][0]['offset']}\n" in header
    assert "WAKE_INPUT0_SHAPE {1, 8, 8, 4}" in header and "WAKE_INPUT0_ZERO_POINT (-7)" in header
    assert result["flash_bytes"] >= 8 * 36 and (result["stack_bytes"] is None) == (target == "c")


@pytest.mark.parametrize("shape", ["2,6,10,4", "{}=2x6x10x4"])
def test_shape_takes_the_place_of_the_files(command, model, shape):
    words = "export", model, "--target", "c", "-o", "a", "--json"
    before = command(*words).json
    after = command(*words, "--shape", shape.format(before["inputs"][0]["name"])).json
    assert after["inputs"][0]["shape"] == [2, 6, 10, 4]
    assert np.subtract(after["outputs"][0]["shape"], before["outputs"][0]["shape"]).tolist() == [1, -2, 2, 0]


@pytest.mark.parametrize(
    ("shape", "status", "message"),
    [
        ("1,-8,8,4", 2, "give sizes"),
        ("z=1,8,8,4", 1, "no input 'z'"),
        ("8,4", 1, "4 sizes"),
        ("1,8,8,8", 1, "features"),
    ],
)
def test_a_bad_shape_is_refused(command, model, shape, status, message):
    assert message in command("export", model, "--target", "c", "-o", "a", "--shape", shape, status=status).err


def test_the_help_lists_every_target(command):
    assert set(TARGETS) <= set(command("export", "--help").out.replace(",", " ").replace(".", " ").split())


def test_the_same_model_gives_the_same_files(command, model, tmp_path):
    for folder in "ab":
        assert "RAM" in command("export", model, "--target", "M4", "-o", folder).out
    assert (tmp_path / "a/libmodel.a").read_bytes() == (tmp_path / "b/libmodel.a").read_bytes()


def test_the_report_has_each_layer_s_ram_and_estimated_cycles(command, model):
    words = "export", model, "-t", "cortex-m4", "-o", "a", "--package", "zephyr"
    result, text = command(*words, "--json").json, command(*words).out
    (layer,) = result["layers"]
    assert layer["estimated_cycles"] == result["estimated_cycles"] > 8 * 8 * 8 * 36 / 2
    assert 8 * 8 * 8 < layer["ram_bytes"] <= result["arena_bytes"] and Path("a/zephyr/module.yml").exists()
    assert "an estimate, not a measurement" in text and "#" * 19 in text
    assert command("export", model, "-t", "wasm32", "-o", "b", "--json").json["estimated_cycles"] is None


def test_ram_is_a_limit_on_the_arena(command, model, tmp_path):
    words = "export", model, "--target", "cortex-m4", "-o"
    quickest, needed = (command(*words, "a", "--ram", goal, "--json").json["arena_bytes"] for goal in ("1K", "least"))
    assert needed <= quickest == command(*words, "a", "--json").json["arena_bytes"]
    command(*words, "a", "--ram", needed)
    refusal = command(*words, "b", "--ram", needed - 1, status=1).err
    assert f"{needed:,} bytes, 1 more" in refusal and "peak is at CONV_2D (operator 0)" in refusal
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--target", "z80"], 1, "choose one of cortex-m0plus"),
        (["--prefix", "../x"], 1, "must be a letter"),
        (["--ram", "lots"], 2, "number of bytes"),
        (["--package", "make"], 1, "choose one of arduino, cmake"),
        (["--package", "esp-idf", "--target", "m4"], 1, "cannot hold cortex-m4; choose one of rv32, rv32f, c"),
        (["--stream-input", "--target", "wasm32"], 1, "is for microcontrollers"),
        (["x.npy"], 2, "only for --verify"),
        (["--signature", "none"], 1, "no signature 'none'"),
        (["-o", "model.tflite"], 1, "cannot write to the folder"),
    ],
)
def test_bad_arguments(command, model, words, status, message):
    assert message in command("export", model, "--target", "c", "-o", "out", *words, status=status).err


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (single_op("WHERE", [boolean(4)], i64(0, 1)), "WHERE (operator 0): its output's shape depends on its data"),
        (single_op("EQUAL", [string(2), string(2)], boolean()), "EQUAL (operator 0): it works on string tensors"),
        (single_op("CUSTOM:Mystery", [f32(2)], f32(2)), "CUSTOM:Mystery (operator 0)"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(command, model, message, tmp_path):
    assert message in command("export", model, "--target", "cortex-m4", "-o", "out", status=1).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", ["cortex-m4", "rv32"])
@pytest.mark.parametrize("large", ["outputs", "inner tensors"])
def test_what_32_bits_cannot_address_is_refused(command, target, large, tmp_path):
    def build(g, x):
        squares = [g.apply("FULLY_CONNECTED", x, x, None) for _ in range(2)]  # of 1 GiB each
        return squares if large == "outputs" else g.apply("BATCH_MATMUL", g.apply("BATCH_MATMUL", *squares), x)

    refusal = command("export", model_of(graph([f32(1 << 14, 1)], build)), "-t", target, "-o", "out", status=1).err
    assert "32-bit addresses" in refusal and not (tmp_path / "out").exists()


def test_verifying_says_what_to_install(command, model, monkeypatch):
    monkeypatch.setenv("PATH", "")
    refusal = command("export", model, "--target", "cortex-m55", "-o", "out", "--verify", status=1).err
    assert "apt-get install gcc-arm-none-eabi qemu-system-arm" in refusal


@pytest.mark.slow
def test_verifying_on_seeded_and_on_given_inputs(command, model):
    installed(TARGETS["cortex-m4"])
    words = "export", model, "--target", "cortex-m4", "-o", "out", "--verify", "--keep-inputs"
    text = command(*words).out
    assert "the same bytes as on the host" in text and "instructions, which are not cycles" in text
    np.save("x.npy", np.ones((1, 8, 8, 4), np.int8))
    verdict = command(*words, "x.npy", "--json").json["verified"]
    assert verdict["identical"] and verdict["instructions"] > 8 * 8 * 8 * 36 / 2


# As release 0.1 wrote it, with the prefix `old`.
UNGUARDED = """/* Runs the model once on inputs that stand for zero. It needs no C library. */
#include "old.h"

static unsigned char arena[OLD_ARENA_BYTES] __attribute__((aligned(OLD_ARENA_ALIGNMENT)));
volatile old_output0_t old_first_result;

int main(void) {
  long i;
  int status;
  old_init(arena);
  for (i = 0; i < OLD_INPUT0_ELEMENTS; ++i) old_input0(arena)[i] = OLD_INPUT0_ZERO_POINT;
  status = old_run(arena);
  old_first_result = old_output0(arena)[0];
  return status;
}
"""


@pytest.mark.parametrize("prefix", ["old", "new"])
def test_a_folder_that_is_built_whole_leaves_the_programs_main(command, model, prefix):
    """As Arduino links: all of a library's sources, and then an archive that holds main."""
    require_programs("gcc", "ar")
    command("export", model, "-t", "c", "-o", "library", "--prefix", "old")
    Path("library/old_example.c").write_text(UNGUARDED)
    command("export", model, "-t", "c", "-o", "library", "--prefix", prefix)
    Path("core.c").write_text("int main(void) { return 42; }\n")
    build = "gcc -c core.c && ar rc core.a core.o && gcc -std=c99 -pedantic-errors {} library/*.c core.a && ./a.out"
    assert subprocess.run(build.format(""), shell=True).returncode == 42
    assert subprocess.run(build.format("-DOLD_EXAMPLE_MAIN"), shell=True).returncode == 0


def test_an_export_replaces_only_a_library_of_its_own(command, model):
    words = "export", model, "-t", "cortex-m4", "-o", ".", "--prefix", "m"
    Path("libm.a").write_bytes(theirs := b"!<arch>\nsinf\0")
    assert "libm.a was not written by nnkiln" in command(*words, status=1).err
    assert Path("libm.a").read_bytes() == theirs and not Path("m.h").exists()
    Path("libm.a").unlink()
    command(*words)
    command(*words)


def test_an_export_keeps_what_the_user_wrote(command, model):
    words = "export", model, "-t", "c", "-o", ".", "--prefix", "old"
    for name in ("old.h", "old.c"):
        Path(name).write_text("int mine;")
        assert f"{name} was not written by nnkiln" in command(*words, status=1).err
        assert [path.read_text() for path in Path().glob("old*")] == ["int mine;"]
        Path(name).unlink()
    Path("old_example.c").write_text(edited := UNGUARDED.replace("return status", "return 7"))
    assert "its main replaces the program's" in command(*words).err
    assert Path("old_example.c").read_text() == edited and Path("old.c").exists()


def test_no_code_of_an_earlier_export_stays_beside_the_new_header(command, model):
    for target, code in (("c", "model.c"), ("cortex-m4", "libmodel.a"), ("c", "model.c")):
        command("export", model, "-t", target, "-o", "out")
        assert {path.name for path in Path("out").iterdir()} == {code, "model.h", "model_example.c"}
