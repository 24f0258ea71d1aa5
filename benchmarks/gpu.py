"""The OpenCL back end against PyTorch on the same card, eager and as CUDA graphs, in float32 and with the copies.

    python benchmarks/gpu.py --json gpu.json

Needs an NVIDIA or AMD card with both PyTorch and OpenCL. PyTorch is timed in both memory layouts, with TF32 off
and cuDNN's autotuner on, and its faster layout counts. Start-up is timed in fresh processes, with empty caches and then
full ones. `--alone` does without PyTorch, on any OpenCL device.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gpu_networks import ARCHITECTURES, Network

import nnkiln
from nnkiln.backends.opencl.devices import choose_device
from nnkiln.graph import Array
from nnkiln.tools.bench.timing import interleave

TOLERANCE = 1e-4  # of the largest output
WAYS = "eager", "graph"
_START = """
import sys, time
import numpy, nnkiln, nnkiln.runtime
from nnkiln.backends.opencl import devices
started = time.perf_counter()
devices()
found = time.perf_counter()
net = nnkiln.compile(sys.argv[1], "opencl", device=sys.argv[2])
net.run(numpy.zeros(net.inputs[0].shape, numpy.float32))
print(found - started, time.perf_counter() - started)
"""


def peers_of(network: Network) -> dict[tuple[str, str], Callable[[], Array]]:
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    layouts = {layout: network.in_pytorch(torch, layout == "NHWC") for layout in ("NCHW", "NHWC")}
    return {(way, layout): run for layout, runs in layouts.items() for way, run in zip(WAYS, runs, strict=True)}


def measure(name: str, batch: int, device: int, seconds: float, alone: bool) -> dict[str, Any]:
    network = Network(name, batch)
    ours = nnkiln.compile(network.model, "opencl", device=device, strict=True)
    peers = {} if alone else {" ".join(key): run for key, run in peers_of(network).items()}
    [scores] = ours.run(network.images)
    distance = max((float(np.abs(scores - peer()).max() / np.abs(scores).max()) for peer in peers.values()), default=0)
    if not distance <= TOLERANCE:
        sys.exit(f"{name} at batch {batch} differs from PyTorch by {distance:.1e} of its largest output")
    timings = interleave({"nnkiln": lambda: ours.run(network.images), **peers}, seconds)

    def speedup(way: str) -> dict[str, float]:
        fastest = min((peer for peer in peers if way in peer), key=lambda peer: timings[peer].seconds.median)
        return vars(timings["nnkiln"].speedup_over(timings[fastest]))

    return {
        "model": name,
        "batch": batch,
        "distance": distance,
        "ms": {contender: 1e3 * timing.seconds.median for contender, timing in timings.items()},
        "speedups": {way: speedup(way) for way in WAYS if peers},
        "kernels": [
            {"name": row.kernel, "shapes": row.shapes, "multiply_adds": row.multiply_adds, "us": 1e6 * row.seconds}
            for row in ours.profile(network.images, runs=15)
        ],
    }


def start_up(name: str, device: int) -> dict[str, Any]:
    """Seconds from before the driver is loaded to the first result. The driver's own cache starts empty too."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.tflite"
        nnkiln.save(Network(name, 1).model, path)
        caches = {"NNKILN_CACHE_DIR": folder, "CUDA_CACHE_PATH": f"{folder}/cuda", "POCL_CACHE_DIR": f"{folder}/pocl"}
        command, environment = [sys.executable, "-c", _START, path, str(device)], os.environ | caches
        runs = [subprocess.check_output(command, env=environment | {"NNKILN_CACHE_MB": ""}).split() for _ in range(4)]
    loading, total = np.array(runs, float).T
    return {"model": name, "cold": total[0], "warm": np.median(total[1:]), "loading": np.median(loading[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="an OpenCL device's number, or a part of its name")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contender and model")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--alone", action="store_true", help="time nnkiln only")
    parser.add_argument("--json", type=Path, help="where to write all figures, with each kernel's time")
    options = parser.parse_args()
    device = choose_device(options.device)
    print(f"{device}, {device.version}")
    results: dict[str, Any] = {"device": str(device), "runs": [], "start_up": []}
    for name in ARCHITECTURES:
        for batch in options.batches:
            results["runs"].append(row := measure(name, batch, device.index, options.seconds, options.alone))
            times = ", ".join(f"{contender} {ms:.3f} ms" for contender, ms in row["ms"].items())
            print(f"{name}, batch {batch}: {times}")
            for way, spread in row["speedups"].items():
                speedup = "{median:.2f}× ({low:.2f} to {high:.2f})".format(**spread)
                print(f"  {speedup} of {way}; outputs within {row['distance']:.0e}", flush=True)
    for name in ARCHITECTURES:
        results["start_up"].append(row := start_up(name, device.index))
        print("{model} starts in {cold:.2f} s cold, {warm:.2f} s warm; {loading:.2f} s loads the driver".format(**row))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
