"""A language model on the OpenCL back end beside the CPU's, and attention as one kernel beside three.

    python benchmarks/gpu_language.py --json language.json

The model has the shape of SmolLM2-135M and seeded weights, so nothing is downloaded. `--bundle` times a real one.
"""

import argparse
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import nnkiln
from nnkiln.backends.opencl.devices import choose_device
from nnkiln.graph import DType, Model
from nnkiln.llm.model import decoder_of
from nnkiln.llm.timing import Stopwatch
from nnkiln.tools.bench.machine import cpu_name

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import attention, bundles
from support.decoders import Decoder

SMOL = Decoder(30, 576, 9, 3, 64, 1536, vocabulary=49152, cache=1024, prefills=(128,), weights=DType.INT4, block=32)
SHAPES = {
    "int4": SMOL,
    "int8": replace(SMOL, weights=DType.INT8, block=0),
    "tiny": Decoder(layers=1, cache=16, prefills=(), weights=DType.INT4, block=32),
}
TOLERANCE = (
    0.25  # of the logits' spread. Each layer rounds its inputs to 8 bits, and a last bit can move one by a step.
)
# Heads, rows, places, the width of a head, and the places that the mask shows to the first row.
ATTENTIONS = {
    "decode, 200 of 1,024": (3, 3, 1024, 64, 200),
    "decode, all of 4,096": (8, 4, 4096, 128, 4096),
    "prefill of 128": (3, 384, 1024, 64, 1),
    "MiniLM": (12, 128, 128, 32, 128),
    "MiniLM, batch 32": (384, 128, 128, 32, 128),
    "Whisper's encoder": (6, 1500, 1500, 64, 0),
}


def language(bundle: bytes | Path, device: int, rounds: int) -> list[dict[str, Any]]:
    rows, stopwatches, logits = [], [], []
    for options in ({"backend": "opencl", "device": device}, {"backend": "cpu"}):
        started = time.perf_counter()
        model = nnkiln.LanguageModel(bundle, **options)
        answer = min(64, model.context_length // 2)
        prompt = min(128, model.context_length - answer)
        logits.append(model.logits(range(prompt)))
        threads = decoder_of(model).engines[0].threads
        rows.append({"backend": options["backend"], "threads": threads, "first": time.perf_counter() - started})
        stopwatches.append(Stopwatch(decoder_of(model), prompt, answer))
    if not (distance := float(np.std(logits[0] - logits[1]) / np.std(logits[1]))) <= TOLERANCE:
        sys.exit(f"the device's logits differ from the CPU's by {distance:.2f} of their spread")
    times = [[stopwatch() for stopwatch in stopwatches] for _ in range(rounds)]
    for row, own in zip(rows, zip(*times, strict=True), strict=True):
        first_tokens, later_tokens = zip(*own, strict=True)
        row.update(prefill=prompt / median(first_tokens), decode=1 / median(later_tokens), distance=distance)
    return rows


def attention_microseconds(sizes: tuple[int, ...], device: int) -> dict[str, float]:
    """The device's time in the kernels of one layer. Those that only read the mask run once for all layers."""
    heads, rows, places, width, shown = sizes
    model = attention.attention(
        heads, rows, places, width, width, between=attention.added if shown else attention.unmasked
    )
    arrays = attention.arrays_for(model, attention.window(rows, places, shown - 1, places + rows))
    (graph,) = model.subgraphs
    shares = graph.operators[-1].inputs[0]  # where they are wanted too, the kernels stay apart
    models = {"fused": model, "apart": Model((replace(graph, outputs=(*graph.outputs, shares)),))}
    networks = {name: nnkiln.compile(each, "opencl", device=device, strict=True) for name, each in models.items()}
    np.testing.assert_allclose(*(network.run(*arrays)[0] for network in networks.values()), 0, 1e-4)
    times = {}
    for name, network in networks.items():
        kernels = [row for row in network.profile(*arrays, runs=10) if row.operators]
        first = next((at for at, row in enumerate(kernels) if row.kernel.startswith("attention")), 0)
        times[name] = 1e6 * sum(row.seconds for row in kernels[first:])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--weights", nargs="*", choices=list(SHAPES), default=["int4", "int8"])
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--attention", nargs="*", choices=list(ATTENTIONS), default=list(ATTENTIONS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = choose_device(options.device)
    figures: dict[str, Any] = {"device": str(device), "cpu": cpu_name(), "language": {}, "attention": {}}
    print(f"{device}; {cpu_name()}")
    for name in [options.bundle.name] if options.bundle else options.weights:
        bundle = options.bundle or bundles.language_bundle(SHAPES[name])
        figures["language"][name] = language(bundle, device.index, options.rounds)
        for row in figures["language"][name]:
            where = row["backend"] + f", {row['threads']} thread(s)" * bool(row["threads"])
            rates = f"prefill {row['prefill']:,.0f} and decode {row['decode']:,.0f} tokens/s"
            print(f"{name} on {where}: {rates}; the first token after {row['first']:.1f} s", flush=True)
    for name in options.attention:
        times = figures["attention"][name] = attention_microseconds(ATTENTIONS[name], device.index)
        print(f"attention, {name}: {times['fused']:.1f} us fused, {times['apart']:.1f} us apart", flush=True)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
