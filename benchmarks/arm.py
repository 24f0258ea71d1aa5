"""Counts the instructions of one inference on four Arm64 cores under QEMU, for nnkiln and for LiteRT's Arm wheel.

    python benchmarks/arm.py --corpus models [--mca llvm-mca] [--only NAME...] [--cores CORE...]

nnkiln's code is generated here for each core, and must give the reference's answers. LiteRT runs in an emulated Python,
whose own instructions do not count. Its counts are kept in build/systems. Instructions are not cycles, so --mca also
has llvm-mca 19 or later time each hot block of both as a loop, on its model of the core and with no cache misses.

It needs Debian 12 with qemu-user and gcc-aarch64-linux-gnu.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from cases import BYTE_KINDS, CORPUS_HELP, FLOAT_KINDS, OUTSIDE_THE_MEANS, Case, find_cases

import nnkiln
from nnkiln.graph import DType
from nnkiln.runtime import engine_of

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tools")]
import other_systems  # noqa: E402
from support import f32, single_op, tensor, weights  # noqa: E402
from support.arm import CORES, Block, Emulator, blocks_in, instructions_in  # noqa: E402

LITERT = "ai-edge-litert==2.4.1"
_END_OF_PYTHON = 1 << 24  # Debian's is linked at a low address, and libraries are loaded high
_HOT = 0.995  # of the instructions. The rest are taken to run at the same rate.
_ROUNDS = 20
# LLVM takes an A76 for an A57, and its A53 has no real timings for vectors. These have the same pipelines.
_MODELS = {"cortex-a53": "cortex-a55", "cortex-a76": "neoverse-n1"}
_INVOKE = """
import os, sys, numpy
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
for details, x in zip(interpreter.get_input_details(), numpy.load(sys.argv[2]).values()):
    interpreter.set_tensor(details["index"], x)
interpreter.invoke()
os.getppid(), interpreter.invoke(), os.getppid()
"""


def language_layers(folder: Path) -> list[Case]:
    """A dense layer of 1,024 by 512 as language models store it, for one token and for a prompt of 64."""
    cases, rng = [], np.random.default_rng(0)
    for name, dtype, block in (("int8", DType.INT8, 0), ("int4_in_blocks", DType.INT4, 32)):
        scales = rng.uniform(0.001, 0.002, 512 * (1024 // block if block else 1)).astype(np.float16)
        codes = rng.integers(-dtype.limits[1], dtype.limits[1], (512, 1024), endpoint=True)
        matrix = tensor(dtype, scale=scales, axis=int(bool(block)), block_size=block).with_value(codes)
        for rows in (1, 64):
            inputs = [f32(rows, 1024), matrix, weights(f32(512))]
            cases.append(Case(folder / f"dense_{name}_x{rows}.tflite", "hybrid"))
            nnkiln.save(single_op("FULLY_CONNECTED", inputs, f32(), asymmetric_quantize_inputs=True), cases[-1].path)
    return cases


def litert_blocks(case: Case, core: str, emulator: Emulator) -> list[Block]:
    folder = other_systems.installed("arm64") / LITERT
    if not folder.exists():
        other_systems.install_wheels(folder, ["manylinux_2_27_aarch64"], f"--no-deps {LITERT}")
    if not (kept := folder / f"{case.name}.{core}.blocks").exists():
        np.savez(inputs := emulator.folder / "inputs.npz", *case.inputs())
        board, script = ("arm64", *CORES[core][1:]), ["-c", _INVOKE, case.path.resolve(), inputs]
        kept.write_text(other_systems.emulated_python(board, script, folder, QEMU_PLUGIN=emulator.plugin))
    return [block for block in blocks_in(kept.read_text()) if block.address >= _END_OF_PYTHON]


def our_blocks(case: Case, core: str, emulator: Emulator) -> list[Block]:
    network, inputs = emulator.compile(case.model, core), case.inputs()
    if engine_of(network).survey.is_stateful:
        network.run(*inputs)
        emulator.blocks.clear()
    for ours, theirs in zip(network.run(*inputs), case.expected, strict=True):
        error = np.linalg.norm(ours.astype(np.float64) - theirs)
        if not error <= (1e-3 * np.linalg.norm(theirs) if theirs.dtype.kind == "f" else 0):
            sys.exit(f"{case.name} disagrees with the reference on {core}")
    return emulator.blocks


def cycles_of(blocks: list[Block], core: str, mca: str) -> list[tuple[Block, float]]:
    """The hot blocks, and the cycles that each takes for one run."""
    blocks = sorted(blocks, key=lambda block: -instructions_in([block]))
    totals = np.cumsum([instructions_in([block]) for block in blocks])
    hot = blocks[: np.searchsorted(totals, _HOT * totals[-1]) + 1]
    target = ["-triple=aarch64", "-mattr=+all"]
    octets = " ".join(map(hex, np.concatenate([block.words for block in hot]).astype("<u4").tobytes()))
    listing = _printed([mca.replace("llvm-mca", "llvm-mc"), "--disassemble", *target], octets)
    # A call would count as 100 cycles.
    lines = (re.sub(r"^\tbl(r?)\t", r"\tb\1\t", line) for line in listing.splitlines() if ".text" not in line)
    regions = ("\n".join(["# LLVM-MCA-BEGIN", *(next(lines) for _ in block.words), "# LLVM-MCA-END"]) for block in hot)
    options = [f"-mcpu={_MODELS.get(core, core)}", f"-iterations={_ROUNDS}", "--all-views=false", "--summary-view"]
    report = _printed([mca, "-mtriple=aarch64", "--skip-unsupported-instructions=any", *options], "\n".join(regions))
    return list(zip(hot, (int(n) / _ROUNDS for n in re.findall(r"Total Cycles: +(\d+)", report)), strict=True))


def _printed(command: list[str], text: str) -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def total_cycles(blocks: list[Block], core: str, mca: str) -> float:
    hot = cycles_of(blocks, core, mca)
    share = instructions_in(block for block, _ in hot) / instructions_in(blocks)
    return sum(block.runs * cycles for block, cycles in hot) / share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path, required=True, help=CORPUS_HELP)
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="models whose names contain one")
    parser.add_argument("--cores", nargs="+", choices=list(CORES), default=list(CORES))
    parser.add_argument("--mca", help="the llvm-mca command; modelled cycles then stand in brackets")
    options = parser.parse_args()

    def show(name: str, cells: list[list[float]]) -> None:
        texts = (f"{ratios[0]:.2f}" + "".join(f" ({ratio:.2f})" for ratio in ratios[1:]) for ratios in cells)
        print(f"| {name} | {' | '.join(texts)} |", flush=True)

    def compare(case: Case, core: str) -> list[float]:
        theirs, ours = litert_blocks(case, core, emulator), our_blocks(case, core, emulator)
        ratios = [instructions_in(theirs) / instructions_in(ours)]
        if options.mca:
            ratios.append(total_cycles(theirs, core, options.mca) / total_cycles(ours, core, options.mca))
        return ratios

    print(f"| LiteRT's over nnkiln's | {' | '.join(options.cores)} |\n|---|{'--:|' * len(options.cores)}")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        emulator = Emulator(Path(folder))
        cases = [case for case in find_cases(options.corpus, Path(folder))[0] if case.name not in OUTSIDE_THE_MEANS]
        cases = [c for c in cases + language_layers(Path(folder)) if any(part in c.name for part in options.only)]
        for case in cases:
            rows.append([compare(case, core) for core in options.cores])
            show(case.name, rows[-1])
    for name, kinds in (("int8 and uint8", BYTE_KINDS), ("float", FLOAT_KINDS)):
        if some := [row for case, row in zip(cases, rows, strict=True) if case.kind in kinds]:
            show(f"**geometric mean, {name}**", np.apply_along_axis(geometric_mean, 0, some).tolist())


if __name__ == "__main__":
    main()
