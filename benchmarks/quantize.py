"""`nnkiln.quantize` against Google's ai-edge-quantizer: the error on samples that neither saw, and the time taken.

    pip install . ai-edge-quantizer scikit-image scikit-learn "tokenizers<1" soundfile
    python benchmarks/quantize.py FOLDER... [--scheme int16x8] [--only NAME...]
    python benchmarks/quantize.py FOLDER... --time

The folders hold the models: the corpus, and those of `make_models.py`. Both tools get the same samples, and LiteRT
runs both results. The error is the worst output's root mean square difference from the float model, over its own root
mean square.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import quantize_samples as real
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_quantizer import quantizer, recipe

import nnkiln
from nnkiln.formats import serialize
from nnkiln.graph import DType, Signature
from nnkiln.tools.bench.machine import cpu_name

_SIGNED, _UNIT = real.pictures(127.5, 127.5), real.pictures(0, 255)
MODELS = {
    "tiny_ic_f32": real.pictures(0, 1),
    "tiny_vww_f32": _UNIT,
    "mobilenet_v1_025_224_f32": _SIGNED,
    "mobilenet_v2_224_f32": _SIGNED,
    "resnet18_f32": real.pictures([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
    "deeplabv3_f32": _SIGNED,
    "tiny_ad_f32": real.spectra,
    "mnist_lstm_f32": real.digits,
    "minilm_128_f32": real.text,
}
RECIPES = {
    "int8": recipe.static_wi8_ai8,
    "int16x8": recipe.static_wi8_ai16,
    "dynamic": recipe.dynamic_wi8_afp32,
    "int4": recipe.dynamic_wi4_afp32,
}


def with_signature(path: Path) -> bytes:
    """The peer calibrates only through one."""
    model = nnkiln.load(path)
    if model.signatures:
        return path.read_bytes()
    graph = model.subgraphs[0]
    ends = ({graph.tensors[n].name: n for n in numbers} for numbers in (graph.inputs, graph.outputs))
    return serialize(replace(model, signatures=(Signature("serving_default", 0, *ends),)))


def by_peer(content: bytes, samples: list[real.Sample], scheme: str) -> bytes:
    model = nnkiln.load(content)
    signature, inputs = model.signatures[0], model.subgraphs[0].inputs
    named = [{name: sample[inputs.index(n)] for name, n in signature.inputs.items()} for sample in samples]
    tool = quantizer.Quantizer(bytearray(content), RECIPES[scheme]())
    ranges = tool.calibrate({signature.key: named}) if tool.need_calibration else None
    return bytes(tool.quantize(ranges).quantized_model)


def by_nnkiln(content: bytes, samples: list[real.Sample], scheme: str, uniform: bool = False) -> bytes:
    return serialize(nnkiln.quantize(content, map(tuple, samples), scheme, uniform=uniform))


def outputs_of(content: bytes, samples: list[real.Sample]) -> list[np.ndarray]:
    """Real numbers go in and come out, whatever the model's types."""
    interpreter = Interpreter(
        model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    interpreter.allocate_tensors()
    results = []
    for sample in samples:
        interpreter.reset_all_variables()
        for port, x in zip(interpreter.get_input_details(), sample, strict=True):
            scale, zero_point = port["quantization"]
            if scale and x.dtype != port["dtype"]:
                limits = np.iinfo(port["dtype"])
                x = np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max).astype(port["dtype"])
            interpreter.set_tensor(port["index"], x)
        interpreter.invoke()
        ports = [
            (interpreter.get_tensor(port["index"]), *port["quantization"]) for port in interpreter.get_output_details()
        ]
        results.append([(y.astype(np.float32) - zero_point) * (scale or 1) for y, scale, zero_point in ports])
    return [np.stack(column) for column in zip(*results, strict=True)]


def error_of(content: bytes, samples: list[real.Sample], expected: list[np.ndarray]) -> float:
    pairs = zip(outputs_of(content, samples), expected, strict=True)
    return max(float(np.sqrt(np.mean((y - x) ** 2, dtype=float) / np.mean(x**2, dtype=float))) for y, x in pairs)


def wide_operators(content: bytes) -> int:
    graph = nnkiln.load(content).subgraphs[0]
    wide = (op for op in graph.operators if graph.tensors[op.outputs[0]].dtype in (DType.FLOAT32, DType.INT16))
    return sum("QUANTIZE" not in op.name for op in wide)


def input_shape(content: bytes) -> tuple[int, ...]:
    graph = nnkiln.load(content).subgraphs[0]
    return graph.tensors[graph.inputs[0]].shape


def compare_errors(paths: dict[str, Path], scheme: str, uniform: bool, keep: Path) -> None:
    print(
        "| model | ai-edge-quantizer | nnkiln | ratio | kB | operators in float or 16 bits |\n|---|--:|--:|--:|--:|--:|"
    )
    ratios = []
    for name, path in paths.items():
        content, kept = with_signature(path), keep / f"{name}.{scheme}.tflite"
        samples, test = (MODELS[name](input_shape(content), *part) for part in ((100, False), (40, True)))
        if not kept.exists():
            kept.write_bytes(by_peer(content, samples, scheme))
        results, expected = (kept.read_bytes(), by_nnkiln(content, samples, scheme, uniform)), outputs_of(content, test)
        theirs, ours = (error_of(result, test, expected) for result in results)
        ratios.append(ours / theirs)
        sizes = " / ".join(f"{len(result) / 1000:,.0f}" for result in results)
        floats = " / ".join(str(wide_operators(result)) for result in results)
        print(f"| `{name}` | {theirs:.2%} | {ours:.2%} | {ratios[-1]:.2f} | {sizes} | {floats} |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} | | |")


def compare_times(path: Path, scheme: str, rounds: int) -> None:
    """Each has its default threads. nnkiln compiles anew in each round."""
    content = with_signature(path)
    samples = MODELS[path.stem](input_shape(content), 200, False)
    times: dict[str, list[tuple[float, float]]] = {"ai-edge-quantizer": [], "nnkiln": []}
    for _ in range(rounds):
        for taken, tool in zip(times.values(), (by_peer, by_nnkiln), strict=True):
            start = time.perf_counter(), time.process_time()
            tool(content, samples, scheme)
            taken.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    theirs, ours = (np.min(taken, axis=0) for taken in times.values())
    print(f"{path.stem} with 200 pictures on {cpu_name()}, the best of {rounds}")
    for kind, their, our in zip(("elapsed", "CPU time"), theirs, ours, strict=True):
        print(f"{kind}: ai-edge-quantizer {their:.1f} s, nnkiln {our:.1f} s, ratio {our / their:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--scheme", choices=RECIPES, default="int8")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--uniform", action="store_true", help="let nnkiln give no layer more bits")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the peer's results from run to run")
    parser.add_argument("--time", type=int, nargs="?", const=3, metavar="ROUNDS", help="time MobileNetV2 instead")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    found = {path.stem: path for folder in arguments.folders for path in folder.glob("*.tflite")}
    names = ["mobilenet_v2_224_f32"] if arguments.time else arguments.only
    if missing := [name for name in names if name not in found]:
        parser.error(f"the folders lack {', '.join(missing)}")
    if arguments.time:
        compare_times(found[names[0]], arguments.scheme, arguments.time)
        return
    with tempfile.TemporaryDirectory() as scratch:
        compare_errors(
            {name: found[name] for name in names}, arguments.scheme, arguments.uniform, arguments.keep or Path(scratch)
        )


if __name__ == "__main__":
    main()
