"""WebAssembly: its kernels in Node, its module's interface, and the same bytes in Chromium."""

import json
import queue
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support import f16, f32, i32, i64, model_of, random_inputs, single_op
from support.browser import headless_browser
from support.firmware import check_exported
from support.flow import accumulator, graph
from support.layers import conv, depthwise, fully_connected, window
from support.needs import require_programs

import nnkiln
from nnkiln.export import export_model

pytestmark = pytest.mark.slow

INT8 = "int8 per channel"
RELU = window(activation="RELU")
MODELS = {
    "signed results": lambda: conv(INT8, (1, 7, 5, 3), (13, 3, 2, 3), window(stride=(2, 1)), gain=3),
    "rescaled in doubles": lambda: conv(INT8, (1, 30, 30, 4), (20, 1, 1, 4), RELU, zero_points=(0, 0, -128)),
    "factors above one": lambda: conv(INT8, (1, 4, 4, 1), (8, 1, 1, 1), RELU, gain=900),
    "one factor": lambda: depthwise("uint8", (1, 6, 7, 12), (1, 3, 3, 12), RELU),
    "16-bit": lambda: conv("int16x8", (1, 5, 5, 7), (6, 3, 3, 7)),
    "hybrid": lambda: fully_connected("hybrid", (2, 44), (9, 44)),
    "two weights in a byte": lambda: fully_connected("int8x4", (1, 1024), (130, 1024)),
    "float": lambda: conv("float", (1, 6, 5, 6), (7, 3, 3, 6)),
    "other types": lambda: model_of(
        graph([f16(9), i64(5)], lambda b, x, n: [b.apply("TANH", b.apply("CAST", x, like=f32())), b.apply("MUL", n, n)])
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_kernels_in_node(name):
    check_exported(MODELS[name](), "wasm32", keep_inputs=name == "float")


def test_state_carries_on():
    check_exported(accumulator(), "wasm32", signature="add")


def test_the_module_explains_what_is_wrong(tmp_path):
    require_programs("node")
    export_model(single_op("GATHER", [f32(4, name='"</script>\u2028'), i32(1)], f32()), "wasm32").write(tmp_path)
    export_model(single_op("NEG", [f32(4)], f32()), "wasm32", prefix="other").write(tmp_path)
    (tmp_path / "main.mjs").write_text("""
        import { load } from "./model.mjs";
        const model = await load(), values = Float32Array.of(5, 6, 7, 8), said = [model.inputs[0].name];
        const tries = [[values, Int32Array.of(2)], [values, Int32Array.of(9)], [values, [2]], [values]];
        for (const arrays of tries) {
          try { said.push([...model.run(...arrays)[0]]); } catch (error) { said.push(error.message); }
        }
        await load("other.wasm").catch((error) => said.push(error.message));
        console.log(JSON.stringify(said));
    """)
    name, good, *errors = json.loads(subprocess.check_output(["node", "main.mjs"], cwd=tmp_path))
    assert (name, good) == ('"</script>\u2028', [7])
    parts = "GATHER (operator 0)", "takes Int32Array(1), not object", "2 inputs, not 1", "different exports"
    assert all(part in error for part, error in zip(parts, errors, strict=True))


def test_an_export_replaces_only_files_of_its_own(tmp_path):
    package = export_model(single_op("NEG", [f32(4)], f32()), "wasm32")
    assert package.write(tmp_path) == package.write(tmp_path)
    (tmp_path / "model.wasm").write_bytes(b"\0asm\1\0\0\0")
    with pytest.raises(nnkiln.InputError, match=r"model\.wasm was not written by nnkiln"):
        package.write(tmp_path)


def test_chromium_gives_the_reference_s_bytes(tmp_path):
    model, answers = conv(INT8, (1, 9, 9, 8), (24, 3, 3, 8), RELU), queue.Queue()
    export_model(model, "wasm32").write(tmp_path)
    (x,) = random_inputs(model, np.random.default_rng(0))
    (tmp_path / "index.html").write_text(f"""<script type="module">
        const run = async ({{ load }}) => (await load()).run(Int8Array.from({x.ravel().tolist()}))[0];
        fetch("answer", {{ method: "POST", body: await import("./model.mjs").then(run).catch(String) }});
    </script>""")

    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".mjs": "text/javascript", ".html": "text/html"}  # noqa: RUF012

        def do_POST(self):
            answers.put(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        words = [*headless_browser(tmp_path), f"http://127.0.0.1:{server.server_port}/"]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as browser:
            try:
                answer = answers.get(timeout=200)
            finally:
                browser.terminate()
                server.shutdown()
    assert answer == nnkiln.compile(model, "reference").run(x)[0].tobytes()
