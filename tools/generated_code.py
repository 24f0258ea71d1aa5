"""Writes the code that nnkiln generates for some models into a folder, so that `diff -r` shows what a change did to it.

    python tools/generated_code.py FOLDER MODEL... [--only avx2,opencl,cortex-m4]

That is LLVM IR for each instruction set, with one thread and with four; OpenCL C, if there is a device; and the files
of each export. Weights and other tables appear as digests. Only exports go through LLVM, so the others are quick.
"""

import argparse
import hashlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln.backends.cpu import codegen as cpu
from nnkiln.backends.cpu.isa.choice import ISAS
from nnkiln.backends.firmware.targets import TARGETS
from nnkiln.backends.opencl import codegen as opencl
from nnkiln.backends.opencl.devices import choose_device
from nnkiln.compiler.ir import Program
from nnkiln.compiler.lowering import lower_region
from nnkiln.export import export_model
from nnkiln.runtime import engine_of
from nnkiln.runtime.placement import obstacle
from nnkiln.transform.economy import with_less_work


def program_of(model: nnkiln.Model) -> Program:
    """Of the operators up to the first that is not compiled."""
    engine = engine_of(nnkiln.compile(model, "reference"))
    walk = engine.code.specializer.walk(engine.index, engine.inputs, engine.state.layout)
    nodes = walk.advance()[0]
    nodes = nodes[: next((at for at, node in enumerate(nodes) if obstacle(node)), len(nodes))]
    read = {number for node in nodes for number in node.operator.inputs}
    outputs = [number for node in nodes for number in node.operator.outputs if number not in read]
    inputs = dict(zip(engine.subgraph.inputs, engine.inputs, strict=True))
    return lower_region(with_less_work(nodes, outputs), inputs, outputs)[0]


def digests(*arrays: object) -> str:
    return "".join(f"\n; {hashlib.sha256(np.asarray(array).tobytes()).hexdigest()[:16]}" for array in arrays)


def files_for(model: nnkiln.Model, program: Program, kind: str) -> Iterator[tuple[str, bytes]]:
    if kind in ISAS:
        for threads in (1, 4):
            source, image = cpu.generate_module(cpu.prepare(program, ISAS[kind], threads), ISAS[kind], threads)
            yield f"{kind}.{threads}.ll", (source + digests(image.places, *image.constants)).encode()
    elif kind == "opencl":
        for half in (False, True):
            kernels = opencl.generate_program(
                opencl.prepare(program, choose_device(None), half), choose_device(None), half
            )
            yield (
                f"{'half' if half else 'single'}.cl",
                f"{kernels.source}\n{kernels.commands}{digests(*kernels.weights.values())}".encode(),
            )
    else:
        yield from ((f"{kind}.{name}", contents) for name, contents in export_model(model, kind).files.items())


def main() -> None:
    kinds = [*ISAS, "opencl", *TARGETS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--only", default=",".join(kinds), help="some of %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.only.split(",")) - set(kinds):
        parser.error(f"--only takes {', '.join(kinds)}, and not {', '.join(unknown)}")
    warnings.simplefilter("ignore", nnkiln.FallbackWarning)
    for path in arguments.models:
        model, folder = nnkiln.load(path), arguments.folder / path.stem
        folder.mkdir(parents=True, exist_ok=True)
        program = program_of(model)
        for kind in arguments.only.split(","):
            with suppress(nnkiln.UnsupportedError, nnkiln.BackendError):  # the file's absence shows
                for name, contents in files_for(model, program, kind):
                    (folder / name).write_bytes(contents)


if __name__ == "__main__":
    main()
