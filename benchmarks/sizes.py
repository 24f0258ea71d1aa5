"""Times one network over many input sizes: against LiteRT with its resizes, and against exact code for each size.

    python benchmarks/make_models.py
    python benchmarks/sizes.py

It prints Markdown. All runs have one thread, and start from an empty cache.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from make_models import DEFAULT_FOLDER

import nnkiln
from nnkiln.backends.cpu import CpuBackend
from nnkiln.graph import Array, Shape
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.timing import interleave

LENGTHS = [(1, length) for length in range(8, 128, 3)]
PICTURES = [
    (batch, height, width, 3)
    for batch, sides in (
        (1, [(96, 96), (128, 128), (160, 160), (192, 192), (256, 256), (320, 320), (120, 160), (240, 320), (225, 301)]),
        (2, [(96, 96), (160, 160), (224, 224), (144, 256)]),
        (4, [(96, 96), (128, 128), (224, 224), (97, 131)]),
        (8, [(96, 96), (160, 160), (224, 224)]),
    )
    for height, width in sides
]
_PASSES = 3


def inputs_for(net: nnkiln.Network, shape: Shape) -> list[Array]:
    noise = np.random.default_rng(0).uniform(-1, 1, shape)
    return [noise.astype(info.dtype) if info.dtype.kind == "f" else np.ones(shape, info.dtype) for info in net.inputs]


def resizing_litert(path: Path) -> Callable[..., list[Array]]:
    interpreter = Interpreter(str(path), num_threads=1)
    given, made = (
        [each["index"] for each in ends] for ends in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def run(*inputs: Array) -> list[Array]:
        for index, x in zip(given, inputs, strict=True):
            interpreter.resize_tensor_input(index, x.shape)
        interpreter.allocate_tensors()
        for index, x in zip(given, inputs, strict=True):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, made))

    return run


def seconds_of(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def over_all_sizes(path: Path, shapes: Sequence[Shape], compiles: list[Any], cache: Path) -> dict[str, str]:
    """The general program is made at a size that is not among `shapes`. The two runtimes then take turns at each."""
    net, peer = nnkiln.compile(path, threads=1), resizing_litert(path)
    other = tuple(size + 1 if axis == 1 else size for axis, size in enumerate(shapes[0]))
    making = seconds_of(net.run, *inputs_for(net, other))
    peer(*inputs_for(net, other))
    compiles.clear()
    ours, theirs, delays = [], [], []
    for shape in shapes:
        inputs = inputs_for(net, shape)
        ours.append(seconds_of(net.run, *inputs))
        theirs.append(seconds_of(peer, *inputs))
        delays.append(ours[-1] - statistics.median(seconds_of(net.run, *inputs) for _ in range(_PASSES)))
        for actual, expected in zip(net.run(*inputs), peer(*inputs), strict=True):
            if not np.abs(actual - expected).max() <= 1e-3 * np.abs(expected).max():
                raise SystemExit(f"{path.name} at {shape}: the results differ from LiteRT's")
    cached = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
    return {
        "sizes": str(len(shapes)),
        "first other size": f"{making:.2f} s",
        "compiles after that": str(len(compiles)),
        "first call less a later one, worst": f"{1e3 * max(delays):.1f} ms",
        "all first calls": f"{sum(ours):.2f} s",
        "LiteRT": f"{sum(theirs):.2f} s",
        "cache over the model's size": f"{cached / path.stat().st_size:.2f}",
    }


def against_exact(path: Path, shapes: Sequence[Shape], seconds: float) -> dict[str, str]:
    general, ratios = nnkiln.compile(path, threads=1), []
    for shape in shapes:
        exact = nnkiln.compile(path, threads=1, shapes={info.name: shape for info in general.inputs})
        inputs = inputs_for(general, shape)
        timings = interleave(
            {name: lambda net=net, x=inputs: net.run(*x) for name, net in (("g", general), ("e", exact))}, seconds
        )
        ratios.append(timings["g"].speedup_over(timings["e"]).median)
        print(f"<!-- {path.stem} {shape}: {ratios[-1]:.2f} -->")
    return {"general against exact": f"{statistics.geometric_mean(ratios):.2f}× (least {min(ratios):.2f}×)"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER, help="the folder that make_models.py has filled")
    parser.add_argument("--every", type=int, default=1, help="compile exact code for only one size in this many")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side, at each size")
    arguments = parser.parse_args()
    compiles, compile_program = [], CpuBackend.compile
    CpuBackend.compile = lambda backend, program: compiles.append(None) or compile_program(backend, program)
    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        for path, shapes in (
            (arguments.models / "minilm_open_f32.tflite", LENGTHS),
            (arguments.models / "mobilenet_v2_224_f32.tflite", PICTURES),
        ):
            os.environ["NNKILN_CACHE_DIR"] = str(cache := Path(folder, path.stem))
            columns[path.stem] = over_all_sizes(path, shapes, compiles, cache)
            columns[path.stem] |= against_exact(path, shapes[:: arguments.every], arguments.seconds)
    print(f"{cpu_name()}, one thread\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


if __name__ == "__main__":
    main()
