"""A model as WebAssembly in Node, against the CPU back end on one thread. The two take turns.

python benchmarks/webassembly.py MODEL...      NNKILN_ISA chooses the instruction set of the native side.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import nnkiln
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.export import export_model
from nnkiln.tools.bench.samples import sample_inputs

ROUNDS, RUNS = 30, 5
TIMER = """
import { createInterface } from "node:readline";
import { readFileSync } from "node:fs";
import { load } from "./model.mjs";
const model = await load();
const arrays = model.inputs.map(({ array }, at) => new globalThis[array](new Uint8Array(readFileSync(`${at}`)).buffer));
for await (const _ of createInterface({ input: process.stdin })) {
  const start = performance.now();
  model.run(...arrays);
  console.log(performance.now() - start);
}
"""


def compare(path):
    model = nnkiln.load(path)
    package, network = export_model(model, "wasm32"), nnkiln.compile(model, threads=1)
    arrays = sample_inputs([end.tensor for end in package.inputs], 0)
    native, web = [], []
    with tempfile.TemporaryDirectory() as name:
        package.write(folder := Path(name))
        (folder / "timer.mjs").write_text(TIMER)
        for at, array in enumerate(arrays):
            array.tofile(folder / str(at))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen(["node", "timer.mjs"], cwd=folder, **pipes) as node:
            for _ in range(ROUNDS):
                for _ in range(RUNS):
                    start = time.perf_counter()
                    network.run(*arrays)
                    native.append(1000 * (time.perf_counter() - start))
                for _ in range(RUNS):
                    node.stdin.write("\n")
                    web.append(float(node.stdout.readline()))
    ratio, size = min(web) / min(native), len(package.files["model.wasm"])
    print(
        f"{path.stem}: {min(web):.2f} ms in Node, {min(native):.2f} ms with {chosen_isa().name}: {ratio:.1f} times;",
        end=" ",
    )
    print(f"{size:,} bytes of WebAssembly")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    for model_path in parser.parse_args().models:
        compare(model_path)
