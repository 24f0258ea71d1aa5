"""Exports models for each core, verifies them under QEMU, and prints their memory and instructions.

python benchmarks/firmware.py MODEL... [--targets cortex-m4 rv32]      The target c is built for a Cortex-M4, with -O2.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import nnkiln
from nnkiln.backends.firmware.targets import TARGETS
from nnkiln.export import export_model
from nnkiln.export.boards import board_for
from nnkiln.export.verification import verify
from nnkiln.tools.bench.samples import sample_inputs

C_STACK_BYTES = 2048
PLANS = {"fastest": {}, "least": {"ram_bytes": 0}, "streamed": {"ram_bytes": 0, "stream_input": True}}


def measure(model, target, options):
    package, board = export_model(model, target, **options), None
    firmware = package.firmware
    if target == "c":
        board = board_for(TARGETS["cortex-m4"], "hard")
        board = replace(board, libraries=(*board.libraries, "-O2"))
        header = package.files["model.h"] + b"#define MODEL_STACK_BYTES %d\n" % C_STACK_BYTES
        with_stack = replace(firmware, stack_bytes=C_STACK_BYTES)
        package = replace(package, firmware=with_stack, files=package.files | {"model.h": header})
    verdict = verify(package, model, [sample_inputs([end.tensor for end in package.inputs], 0)], board=board)
    cycles = sum(layer.cost.cycles for layer in firmware.layers if layer.cost)
    sizes = f"arena {package.arena_bytes:,}, flash {firmware.flash_bytes:,}, stack {firmware.stack_bytes}"
    return f"{sizes}, {(verdict.instructions or 0) / 1e6:.3f} M instructions, {cycles / 1e6:.3f} M cycles estimated"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument(
        "--targets", nargs="+", default=["cortex-m4", "cortex-m55", "cortex-m0plus", "rv32", "rv32v", "c"]
    )
    arguments = parser.parse_args()
    for name in arguments.targets:
        for path in arguments.models:
            for plan in PLANS if name == "cortex-m4" else ["fastest"]:
                try:
                    print(f"{name} {path.stem} {plan}: {measure(nnkiln.load(path), name, PLANS[plan])}", flush=True)
                except nnkiln.UnsupportedError as error:
                    print(f"{name} {path.stem} {plan}: {error}")
