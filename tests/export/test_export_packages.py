"""Packages in their own build systems. ESP-IDF and Zephyr are too large to install, so CMake functions stand in."""

import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from support import f32, i8, model_of, single_op
from support.flow import graph
from support.layers import conv, fully_connected
from support.needs import require_programs

import nnkiln
from nnkiln.export import export_model
from nnkiln.export.boards import board_for
from nnkiln.export.build_systems import BUILD_SYSTEMS

pytestmark = pytest.mark.slow

PATTERN = "(i * 37 % 251 - 125)"


def run(*words, folder=None):
    done = subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def packaged(model, target, system, folder, **options):
    """With an example that fills the input with a pattern. Returns the package, and what the example should print."""
    package = export_model(model, target, prefix="net", **options)
    (example,) = (path for path in package.write(folder, BUILD_SYSTEMS[system])[0] if path.suffix in (".ino", ".cpp"))
    assert "NET_INPUT0_ZERO_POINT" in example.read_text()
    example.write_text(example.read_text().replace("NET_INPUT0_ZERO_POINT", PATTERN))
    tensor = package.inputs[0].tensor
    i = np.arange(tensor.size) % (tensor.size // tensor.shape[1] if package.streams_input else tensor.size)
    (output,) = nnkiln.compile(model, "reference").run((i * 37 % 251 - 125).astype(np.int8).reshape(tensor.shape))
    assert len(set(output.flat[:16])) > 4
    return package, [0, *output.flat[:16]]


def numbers(text):
    return list(map(int, text.split()))


def small_conv():
    return conv("int8 per channel", (1, 10, 6, 4), (8, 3, 3, 4))


# Each has more weights than an ATmega2560 has RAM. The second's may lie past the 64 KB that a near pointer reaches.
ON_AVR = {
    "near": (lambda: conv("int8 per channel", (1, 6, 2, 64), (16, 3, 3, 64)), {"stream_input": True}),
    "far": (lambda: fully_connected("int8", (1, 600), (48, 600)), {}),
}


# QEMU 7.2 never gets past a `ret` that is skipped. This takes the place of the one routine of libgcc's that has one.
WITHOUT_A_SKIPPED_RETURN = """
.global __usmulhisi3, __usmulhisi3_tail
__usmulhisi3: call __umulhisi3
__usmulhisi3_tail: tst r27
  brpl 1f
  sub r24, r18
  sbc r25, r19
1: ret
"""


@pytest.mark.parametrize("case", ON_AVR)
def test_arduino_builds_it_and_an_avr_runs_it_from_flash(case, tmp_path):
    require_programs("arduino-builder", "avr-gcc", "qemu-system-avr")
    make, options = ON_AVR[case]
    package, expected = packaged(make(), "c", "arduino", tmp_path / "libraries/net", **options)
    run("avr-gcc", "-mmcu=atmega2560", "-Wall", "-Werror", "-fsyntax-only", tmp_path / "libraries/net/src/net.c")
    (tmp_path / "libraries/net/examples/net_example/multiply.S").write_text(WITHOUT_A_SKIPPED_RETURN)
    (build := tmp_path / "build").mkdir()
    said = run(
        *("arduino-builder", "-compile", "-tools", "/usr/bin", "-fqbn", "arduino:avr:mega:cpu=atmega2560"),
        *("-hardware", "/usr/share/arduino/hardware", "-hardware", "/usr/share/arduino-builder"),
        *("-prefs", "compiler.cpp.extra_flags=-DDECIMAL_DIG=__DECIMAL_DIG__"),  # which Debian's core lacks
        *("-libraries", tmp_path / "libraries", "-build-path", build),
        tmp_path / "libraries/net/examples/net_example/net_example.ino",
    )
    variables = int(re.search(r"Global variables use (\d+) bytes", said)[1])
    assert package.firmware.flash_bytes > 8192 and 0 <= variables - package.arena_bytes < 256  # Serial's buffers
    (serial := tmp_path / "serial").touch()
    words = "-M", "mega2560", "-bios", build / "net_example.ino.elf", "-display", "none", "-serial", f"file:{serial}"
    with subprocess.Popen(["qemu-system-avr", "-monitor", "none", *words], stdin=subprocess.DEVNULL) as board:
        deadline = time.monotonic() + 120
        while serial.read_text().count("\n") < len(expected) and time.monotonic() < deadline and board.poll() is None:
            time.sleep(0.05)
        board.kill()
    assert numbers(serial.read_text()) == expected


def test_an_esp8266_reads_its_constants_by_words_from_flash(tmp_path):
    require_programs("cc", "c++", "size")
    _, expected = packaged(small_conv(), "c", "cmake", tmp_path, stream_input=True)
    run("cc", "-DESP8266", "-std=c99", "-Wall", "-Wextra", "-Werror", "-O1", "-c", "src/net.c", folder=tmp_path)
    sizes = dict(line.split()[:2] for line in run("size", "-A", "net.o", folder=tmp_path).splitlines()[2:] if line)
    assert int(sizes[".irom.text"]) > 8 * 36 and int(sizes.get(".rodata", 0)) + int(sizes[".data"]) == 0
    run("c++", "-Isrc", "examples/net_example.cpp", "net.o", folder=tmp_path)
    assert numbers(run("./a.out", folder=tmp_path)) == expected


@pytest.mark.parametrize("target", ["cortex-m4", "c"])
def test_cmake_builds_it_for_a_cortex_m(target, tmp_path):
    require_programs("cmake", "make", "arm-none-eabi-g++", "qemu-system-arm")
    _, expected = packaged(small_conv(), target, "cmake", tmp_path / "net")
    board, harness = (
        board_for(export_model(small_conv(), "cortex-m4").target),
        Path(nnkiln.__file__).parent / "export/harness",
    )
    (tmp_path / "board.ld").write_text(board.files["board.ld"])
    (tmp_path / "main.cpp").write_text(
        '#include <net.hpp>\nextern "C" {\n#include "board.h"\n}\n'
        "int main() {\n  nnkiln::NetModel network;\n"
        f"  for (long i = 0; i < network.input0_size(); ++i) network.input0()[i] = {PATTERN};\n"
        "  const int status = network.run();\n  open_files();\n  write_outputs(network.output0(), 16);\n"
        "  return status;\n}\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(firmware C CXX)\nadd_subdirectory(net)\n"
        f'add_executable(firmware main.cpp "{harness}/bare_metal.c")\n'
        f'target_include_directories(firmware PRIVATE "{harness}")\n'
        "target_link_libraries(firmware PRIVATE nnkiln::net gcc)\n"
        f'target_link_options(firmware PRIVATE -nostdlib -T "{tmp_path}/board.ld")\n'
    )
    flags = "-mcpu=cortex-m4 -mthumb -Os -ffreestanding -Wall -Wextra -Werror -DCLOCK_MHZ=25 -DUSES_COPROCESSOR=0"
    settings = {"SYSTEM_NAME": "Generic", "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY", "C_FLAGS": flags}
    settings |= {"C_COMPILER": "arm-none-eabi-gcc", "CXX_COMPILER": "arm-none-eabi-g++"}
    settings["CXX_FLAGS"] = f"{flags} -std=c++11 -fno-exceptions"
    run("cmake", "-B", "build", *(f"-DCMAKE_{name}={value}" for name, value in settings.items()), folder=tmp_path)
    run("cmake", "--build", "build", folder=tmp_path)
    run(*board.emulator, "build/firmware", folder=tmp_path)
    assert np.fromfile(tmp_path / "outputs", np.int8).tolist() == expected[1:]


STAND_INS = {
    "cmake": "set(NET_BUILD_EXAMPLE ON CACHE BOOL on)\nadd_subdirectory(net)\n"
    "set_target_properties(net_example PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR} OUTPUT_NAME app)",
    "esp-idf": """
function(idf_component_register)
  cmake_parse_arguments(GIVEN "" "" "SRCS;INCLUDE_DIRS" ${ARGN})
  target_sources(app PRIVATE ${GIVEN_SRCS})
  target_include_directories(app PRIVATE ${GIVEN_INCLUDE_DIRS})
endfunction()
file(WRITE ${CMAKE_BINARY_DIR}/start.c "void app_main(void); int main(void) { app_main(); }")
add_executable(app ${CMAKE_BINARY_DIR}/start.c)
add_subdirectory(net)
add_subdirectory(net/examples/net_example/main)""",
    "zephyr": """
set(CONFIG_NNKILN_NET y)
function(zephyr_include_directories)
  target_include_directories(app PRIVATE ${ARGN})
endfunction()
function(zephyr_library_named)
endfunction()
function(zephyr_library_sources)
  target_sources(app PRIVATE ${ARGN})
endfunction()
add_executable(app net/samples/net_example/src/main.cpp)
add_subdirectory(net)""",
}


@pytest.mark.parametrize("system", STAND_INS)
def test_the_example_runs_on_this_machine(system, tmp_path):
    require_programs("cmake", "make", "c++")
    _, expected = packaged(small_conv(), "c", system, tmp_path / "net", stream_input=system == "esp-idf")
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.13)\nproject(p C CXX)\n{STAND_INS[system]}\n"
    )
    known = [f"-DCMAKE_{language}_COMPILER_FORCED=1" for language in ("C", "CXX") if system != "cmake"]
    run("cmake", "-B", "build", *known, folder=tmp_path)
    run("cmake", "--build", "build", folder=tmp_path)
    assert numbers(run("build/app", folder=tmp_path)) == expected


def test_the_class_rounds_and_saturates_reals(tmp_path):
    require_programs("cc", "c++")
    like = i8(8, scale=0.5, zero_point=-3)
    model = model_of(graph([like, f32(1)], lambda b, x, y: [b.apply("MAXIMUM", x, x), b.apply("NEG", y)]))
    export_model(model, "c", prefix="two_ends").write(tmp_path, BUILD_SYSTEMS["cmake"])
    (tmp_path / "main.cpp").write_text(
        "#include <math.h>\n#include <stdio.h>\n#include <two_ends.hpp>\nstatic nnkiln::TwoEndsModel network;\n"
        "int main() {\n  const float reals[] = {0, 0.24f, 0.25f, -0.25f, 64.9f, 1e30f, -1e30f, NAN};\n"
        "  for (int i = 0; i < 8; ++i) network.set_input0(i, reals[i]);\n"
        "  network.set_input1(0, 2.5f);\n  network.run();\n"
        "  for (int i = 0; i < 9; ++i)\n"
        '    printf("%g ", double(i < 8 ? network.real_output0(i) : network.real_output1(0)));\n}\n'
    )
    run("cc", "-c", "src/two_ends.c", folder=tmp_path)
    run(
        "c++",
        "-std=c++11",
        "-Wall",
        "-Wextra",
        "-Wconversion",
        "-Werror",
        "-Isrc",
        "main.cpp",
        "two_ends.o",
        folder=tmp_path,
    )
    assert run("./a.out", folder=tmp_path).split() == ["0", "0", "0.5", "-0.5", "65", "65", "-62.5", "-62.5", "-2.5"]


def test_a_package_is_renewed_but_for_what_the_user_edited(tmp_path):
    model, arduino = single_op("NEG", [f32(3)], f32()), BUILD_SYSTEMS["arduino"]
    export_model(model, "c").write(tmp_path, arduino)
    sketch = tmp_path / "examples/model_example/model_example.ino"
    sketch.write_text(edited := sketch.read_text() + "// mine\n")
    _, notes = export_model(model, "cortex-m4").write(tmp_path, arduino)
    assert sketch.read_text() == edited and len(notes) == 2
    assert sorted(path.name for path in tmp_path.glob("src/**/*.*")) == ["libmodel.a", "model.h", "model.hpp"]
    assert (tmp_path / "src/cortex-m4/libmodel.a").exists()
    assert "precompiled=true" in (tmp_path / "library.properties").read_text()
    with pytest.raises(nnkiln.InputError, match="the package of model"):
        export_model(model, "c", prefix="other").write(tmp_path, arduino)
    (tmp_path / "CMakeLists.txt").write_text("project(mine)\n")
    with pytest.raises(nnkiln.InputError, match=r"CMakeLists\.txt was not written by nnkiln"):
        export_model(model, "c").write(tmp_path, BUILD_SYSTEMS["cmake"])
    assert not (tmp_path / "src/model.c").exists()
