"""How busy `nnkiln batch` keeps the cores, and whether its memory grows with the number of images. For Linux.

The whole command is measured from outside, start-up included, with a warm disk cache.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from nnkiln.backends.cpu.host.cores import usable_cores
from nnkiln.tools.bench.machine import cpu_name

_DISTINCT_IMAGES = 100
_SIZE = 500, 375  # the commonest in ImageNet
_SAMPLING_SECONDS = 0.2
_LEAST_BUSY, _MOST_GROWTH = 0.85, 1.1


def make_images(folder: Path, count: int) -> None:
    """Seeded JPEG files with smooth shapes and some grain, about as large as photographs. Later ones are hard links."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"{number:06}.jpg"
        if number >= _DISTINCT_IMAGES:
            path.hardlink_to(folder / f"{number % _DISTINCT_IMAGES:06}.jpg")
            continue
        shapes = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize(_SIZE)
        grainy = np.asarray(shapes) + random.normal(0, 10, (*_SIZE[::-1], 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def memory_of(process: int) -> int:
    """The proportional set size of a process and its descendants, which counts a shared page once."""
    total = 0
    with suppress(OSError):  # it has just ended
        lines = Path(f"/proc/{process}/smaps_rollup").read_text().split("\n")
        total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(memory_of(int(child)) for child in children.read_text().split())
    return total


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(model: Path, count: int, scratch: Path) -> dict[str, float]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    make_images(folder / "images", count)
    command = [
        sys.executable,
        "-m",
        "nnkiln",
        "batch",
        model,
        folder / "images",
        "-o",
        folder / "out.jsonl",
        "--top",
        "5",
    ]
    environment = os.environ | {"NNKILN_CACHE_DIR": str(scratch / "cache")}
    cpu_before, started, memory = cpu_seconds(), time.perf_counter(), 0
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    while process.returncode is None:
        memory = max(memory, memory_of(process.pid))
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SAMPLING_SECONDS)
    seconds = time.perf_counter() - started
    results = (folder / "out.jsonl").read_text().splitlines() if process.returncode == 0 else []
    if sum("outputs" in json.loads(line) for line in results) != count:
        sys.exit(f"not every image got a result:\n{(folder / 'log').read_text()}")
    return {"seconds": seconds, "busy": (cpu_seconds() - cpu_before) / seconds / usable_cores(), "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="such as mobilenet_v2_224_int8.tflite of docs/models.md")
    parser.add_argument("--images", type=int, nargs=2, default=[1000, 10_000], metavar=("FEW", "MANY"))
    arguments = parser.parse_args()
    if not arguments.model.exists():
        parser.error(f"there is no {arguments.model}; name an image classifier with --model")
    print(f"{arguments.model.name} on {cpu_name()}, {usable_cores()} core(s)\n")
    print("| images | seconds | images a second | cores busy | peak memory, MB |\n|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        measure(arguments.model, 1, Path(scratch))  # fills the cache
        few, many = runs = [measure(arguments.model, count, Path(scratch)) for count in arguments.images]
    for count, run in zip(arguments.images, runs, strict=True):
        seconds = run["seconds"]
        print(f"| {count:,} | {seconds:.1f} | {count / seconds:,.0f} | {run['busy']:.0%} | {run['memory'] / 1e6:.0f} |")
    if many["busy"] < _LEAST_BUSY or many["memory"] > _MOST_GROWTH * few["memory"]:
        sys.exit(f"\nmissed: cores at least {_LEAST_BUSY:.0%} busy, in at most {_MOST_GROWTH} times the memory")


if __name__ == "__main__":
    main()
