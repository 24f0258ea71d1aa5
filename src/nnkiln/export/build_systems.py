"""An export as a library of Arduino, CMake, ESP-IDF or Zephyr: where its code goes, and the files around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnkiln.backends.firmware.targets import TARGETS, Target
from nnkiln.export.example import filling, row_reader
from nnkiln.export.lowering import End
from nnkiln.export.wrapper import class_name
from nnkiln.graph import InputError

SOURCES = "src"
_SHOWN = 16  # outputs that an example prints


@dataclass(frozen=True)
class Library:
    prefix: str
    target: Target
    inputs: Sequence[End]
    outputs: Sequence[End]
    streams: bool
    needs_coprocessor: bool

    @property
    def code(self) -> str:
        return f"{SOURCES}/lib{self.prefix}.a" if self.target.triple else f"{SOURCES}/{self.prefix}.c"

    def program(self, includes: Sequence[str], entry: str, show: str, start: str = "", end: str = "") -> str:
        """`show` prints the long that stands for its {}."""
        prefix, first = self.prefix, int(self.streams)
        filled = [(at, port) for at, port in enumerate(self.inputs) if at >= first and port.view.size]
        shown = min(self.outputs[0].view.size, _SHOWN) if self.outputs else 0
        body = [
            *[start] * bool(start),
            *["long i;"] * bool(filled or shown),
            *(filling(prefix, at, port, f"network.input{at}()") for at, port in filled),
            f"const int status = network.run({'read_row' * self.streams});",
            show.format("status"),
        ]
        if shown:
            scale = "1000 * " if self.outputs[0].view.dtype.is_float else ""
            body += [f"for (i = 0; i < {shown}; ++i) {show.format(f'{scale}network.output0()[i]')}"]
        lines = [
            "// Runs the model once on inputs that stand for zero. Prints the status, and then the first outputs",
            "// as they are stored, or floats in thousandths.",
            *(f"#include <{name}>" for name in (*includes, f"{prefix}.hpp")),
            "",
            f"static nnkiln::{class_name(prefix)} network;",
            "",
            *(row_reader(prefix, self.inputs[0]) if self.streams else []),
            f"{entry} {{",
            *(f"  {line}" for line in [*body, *[end] * bool(end)]),
            "}",
        ]
        return "\n".join(lines) + "\n"

    def printing_program(self, entry: str, end: str = "") -> str:
        return self.program(["stdio.h"], entry, 'printf("%ld\\n", static_cast<long>({}));', end=end)


def _text(*lines: str) -> str:
    return "\n".join(lines) + "\n"


def _arduino(library: Library) -> dict[str, str]:
    prefix = library.prefix
    start = "Serial.begin(115200);\n  while (!Serial && millis() < 3000) {}"
    sketch = library.program([], "void setup()", "Serial.println(static_cast<long>({}));", start)
    return {
        "library.properties": _text(
            f"name={prefix}",
            "version=1.0.0",
            "author=nnkiln",
            "maintainer=nnkiln",
            f"sentence=A neural network, compiled for the target {library.target.name}.",
            "paragraph=It needs no interpreter and no heap.",
            "category=Data Processing",
            "url=",
            "architectures=*",
            f"includes={prefix}.hpp",
            *(["precompiled=true", f"ldflags=-l{prefix}"] if library.target.triple else []),
        ),
        f"examples/{prefix}_example/{prefix}_example.ino": f"{sketch}\nvoid loop() {{}}\n",
    }


def _cmake(library: Library) -> dict[str, str]:
    prefix, target, option = library.prefix, f"nnkiln_{library.prefix}", f"{library.prefix.upper()}_BUILD_EXAMPLE"
    if library.target.triple:
        made = [
            f"add_library({target} INTERFACE)",
            f'target_link_libraries({target} INTERFACE "${{CMAKE_CURRENT_SOURCE_DIR}}/{library.code}")',
        ]
    else:
        made = [
            f"add_library({target} STATIC {library.code})",
            f"target_compile_features({target} PRIVATE c_std_99)",
            "if(UNIX)",
            f"  target_link_libraries({target} PRIVATE m)",
            "endif()",
        ]
    lists = _text(
        f"# add_subdirectory() this folder, and link nnkiln::{prefix}.",
        "cmake_minimum_required(VERSION 3.13)",
        f"project({target} C)",
        "",
        *made,
        f'target_include_directories({target} INTERFACE "${{CMAKE_CURRENT_SOURCE_DIR}}/{SOURCES}")',
        f"add_library(nnkiln::{prefix} ALIAS {target})",
        "",
        f'option({option} "Build the example of {prefix}" OFF)',
        f"if({option})",
        "  enable_language(CXX)",
        f"  add_executable({prefix}_example examples/{prefix}_example.cpp)",
        f"  target_compile_features({prefix}_example PRIVATE cxx_std_11)",
        f"  target_link_libraries({prefix}_example PRIVATE nnkiln::{prefix})",
        "endif()",
    )
    program = library.printing_program("int main()", "return status;")
    return {"CMakeLists.txt": lists, f"examples/{prefix}_example.cpp": program}


def _esp_idf(library: Library) -> dict[str, str]:
    prefix, example = library.prefix, f"examples/{library.prefix}_example"
    component = [f'idf_component_register(SRCS "{library.code}" INCLUDE_DIRS "{SOURCES}")']
    if library.target.triple:
        component = [
            f'idf_component_register(INCLUDE_DIRS "{SOURCES}")',
            f'target_link_libraries(${{COMPONENT_LIB}} INTERFACE "${{CMAKE_CURRENT_LIST_DIR}}/{library.code}")',
        ]
    return {
        "CMakeLists.txt": _text("# Put this folder into your project's components/.", *component),
        "idf_component.yml": _text('version: "1.0.0"', f'description: "A neural network for {library.target.name}"'),
        f"{example}/CMakeLists.txt": _text(
            "cmake_minimum_required(VERSION 3.16)",
            'get_filename_component(EXTRA_COMPONENT_DIRS "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)',
            "include($ENV{IDF_PATH}/tools/cmake/project.cmake)",
            f"project({prefix}_example)",
        ),
        f"{example}/main/CMakeLists.txt": _text('idf_component_register(SRCS "main.cpp")'),
        f"{example}/main/main.cpp": library.printing_program('extern "C" void app_main(void)'),
    }


def _zephyr(library: Library) -> dict[str, str]:
    prefix, symbol, sample = library.prefix, f"NNKILN_{library.prefix.upper()}", f"samples/{library.prefix}_example"
    made = [f"zephyr_library_named(nnkiln_{prefix})", f"zephyr_library_sources({library.code})"]
    if library.target.triple:
        made = [f'zephyr_library_import(nnkiln_{prefix} "${{CMAKE_CURRENT_LIST_DIR}}/{library.code}")']
    fpu = ["\tselect FPU"] if library.needs_coprocessor and library.target.native_floats else []
    return {
        "zephyr/module.yml": _text(f"name: nnkiln_{prefix}", "build:", "  cmake: .", "  kconfig: Kconfig"),
        "Kconfig": _text(f"config {symbol}", f'\tbool "The neural network {prefix}"', "\tdefault y", *fpu),
        "CMakeLists.txt": _text(
            "# Add this folder to EXTRA_ZEPHYR_MODULES, or to your west manifest.",
            f"if(CONFIG_{symbol})",
            *(f"  {line}" for line in (f"zephyr_include_directories({SOURCES})", *made)),
            "endif()",
        ),
        f"{sample}/CMakeLists.txt": _text(
            "cmake_minimum_required(VERSION 3.20)",
            'get_filename_component(module "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)',
            'list(APPEND EXTRA_ZEPHYR_MODULES "${module}")',
            "find_package(Zephyr REQUIRED HINTS $ENV{ZEPHYR_BASE})",
            f"project({prefix}_example)",
            "target_sources(app PRIVATE src/main.cpp)",
        ),
        f"{sample}/prj.conf": _text("CONFIG_CPP=y", "CONFIG_MAIN_STACK_SIZE=4096"),
        f"{sample}/src/main.cpp": library.printing_program("int main(void)", "return 0;"),
    }


@dataclass(frozen=True)
class BuildSystem:
    name: str
    files: Callable[[Library], dict[str, str]]
    takes: Callable[[Target], bool]  # besides C source

    def code_folder(self, target: Target) -> str:
        """Arduino looks for a precompiled library under the name of the board's core."""
        return f"{SOURCES}/{target.cpu}" if self.name == "arduino" and target.triple else SOURCES


BUILD_SYSTEMS = {
    system.name: system
    for system in (
        BuildSystem("arduino", _arduino, lambda target: target.is_cortex),
        BuildSystem("cmake", _cmake, lambda target: not target.is_web),
        BuildSystem("esp-idf", _esp_idf, lambda target: target.name in ("rv32", "rv32f")),
        BuildSystem("zephyr", _zephyr, lambda target: target.is_32_bit and not target.is_web),
    )
}


def find_build_system(name: str, target: Target) -> BuildSystem:
    if (system := BUILD_SYSTEMS.get(name.lower().replace("_", "-"))) is None:
        raise InputError(f"there is no kind of package {name!r}; choose one of {', '.join(BUILD_SYSTEMS)}")
    fitting = [each.name for each in TARGETS.values() if not each.triple or system.takes(each)]
    if target.name not in fitting:
        raise InputError(f"a package for {system.name} cannot hold {target.name}; choose one of {', '.join(fitting)}")
    return system
