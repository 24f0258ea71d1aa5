"""The benchmark scripts work, and count only runtimes that are right. Nothing here depends on a time."""

import importlib
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import bundles, needs, opencl
from support.decoders import Decoder

import nnkiln


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def corpus(tmp_path, script):
    """A right model without known answers, and one whose known answer no runtime gives."""
    nnkiln.save(script("stacks").stack("int8", side=6, channels=8, blocks=1), tmp_path / "a&b.tflite")
    nnkiln.save(script("stacks").stack("float", side=6, channels=8, blocks=1), tmp_path / "wrong.tflite")
    np.save(tmp_path / "x.npy", np.ones((1, 6, 6, 8)))
    answer = {"input": "x.npy", "mul": 1, "add": 0, "output": 0, "check": "argmax", "expect": -1}
    manifest = [
        {"file": "a&b.tflite", "kind": "int8", "bench": True},
        {"file": "wrong.tflite", "kind": "float32", "bench": True, "known_answers": [answer]},
        {"file": "absent.tflite", "kind": "int8", "bench": False},
    ]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    return tmp_path


@pytest.mark.slow
def test_speed_writes_its_table_figures_and_chart(script, corpus, monkeypatch, capsys):
    words = "speed.py --corpus . --made . --peers LiteRT --threads 1 --seconds 0.001 --json f.json --chart f.svg"
    monkeypatch.chdir(corpus)
    monkeypatch.setattr(sys, "argv", words.split())
    assert script("speed").main() == 1
    right, wrong = json.loads(Path("f.json").read_text())["rows"]
    assert (list(right["speedup"]), right["multiply_adds"]) == (["LiteRT"], 6 * 6 * 8 * (9 * 8 + 9 + 8))
    assert wrong["left_out"] == dict.fromkeys(["nnkiln", "LiteRT"], "misses a known answer")
    assert "| a&b | int8 |" in capsys.readouterr().out
    assert "a&b" in ElementTree.parse("f.svg").getroot().itertext()


def test_a_runtime_that_computes_something_else_does_not_count(script, corpus):
    case = script("cases").find_cases(corpus, corpus)[0][0]
    [y] = nnkiln.compile(case.model).run(*case.inputs())
    assert case.objection(lambda: [y ^ 1], case.inputs()) == ""
    assert case.objection(lambda: [y[:, ::-1]], case.inputs()) == "disagrees with the reference"


def test_a_folder_needs_no_manifest(script, tmp_path):
    for name in ("a_f16.tflite", "b_int16x8.tflite", "other.tflite"):
        (tmp_path / name).touch()
    cases, _ = script("cases").find_cases(tmp_path, tmp_path)
    assert [(case.name, case.kind) for case in cases] == [("a_f16", "float16"), ("b_int16x8", "int16x8")]


def test_means_take_the_faster_peer_model_by_model(script):
    def row(model="any", **ratios):
        speedup = {name: {"median": ratio} for name, ratio in ratios.items()}
        return {"model": model, "threads": 1, "kind": "uint8", "speedup": speedup}

    rows = [row(LiteRT=4, OpenVINO=1), row(LiteRT=1, OpenVINO=3), row(LiteRT=16), row(), row("yolo11n_int8", LiteRT=9)]
    means = script("report").means(rows)
    assert [(m["models"], m["mean"]) for m in means] == [(3, pytest.approx(4)), (3, pytest.approx(16 ** (1 / 3)))]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_batch_benchmark_measures_the_command(script, tmp_path):
    run = script("batch").measure(Path(__file__).parents[2] / "examples/digits_int8.tflite", 3, tmp_path)
    assert run["busy"] > 0 and run["memory"] > 0


@pytest.mark.slow
def test_data_shapes_agrees_with_litert_on_every_row(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["data_shapes.py", "--seconds", "0.001"])
    assert script("data_shapes").main() == 0
    assert capsys.readouterr().out.count("× |") == 2 * 9


@pytest.mark.slow
def test_language_runs_without_its_peers(script, tmp_path, monkeypatch):
    shape = Decoder(layers=1, vocabulary=5000, cache=256, prefills=(128,))
    (path := tmp_path / "smollm2_135m_int8.litertlm").write_bytes(bundles.language_bundle(shape))
    words = "language.py speed --made . --kinds int8 --threads 1 --rounds 1 --json f.json --peers"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", words.split())
    monkeypatch.setattr(script("bandwidth"), "_BYTES", 1 << 20)
    script("language").main()
    rows = json.loads(Path("f.json").read_text())["speed"]
    assert [(row["figure"][:6], row["llama.cpp"]) for row in rows] == [("prefil", None), *[("decode", None)] * 2]
    matrices, caches = 32 * (2 * 32 + 2 * 16 + 3 * 64 + 5000), 2 * 2 * 8 * 100
    assert script("language").bytes_per_token(path, 100) == 4 * (matrices + caches)


@pytest.mark.slow
def test_the_gpu_s_language_benchmark_times_both_back_ends(script, tmp_path, monkeypatch):
    gpu_language, words = script("gpu_language"), "gpu_language.py --weights tiny --rounds 1 --json f.json"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", words.split())
    monkeypatch.setattr(gpu_language, "ATTENTIONS", {"small": (1, 2, 8, 4, 3)})
    gpu_language.main()
    figures = json.loads(Path("f.json").read_text())
    assert [row["backend"] for row in figures["language"]["tiny"] if row["decode"] > 0] == ["opencl", "cpu"]
    assert min(figures["attention"]["small"].values()) > 0


def test_litert_is_driven_rightly_for_the_divergence(script, tmp_path):
    quality, shape, ids = script("language_quality"), Decoder(), list(range(9))
    (path := tmp_path / "m.litertlm").write_bytes(bundles.language_bundle(shape))
    logits = quality.litert_logits(path)
    assert all(quality.divergence(shape.logits(ids)[n - 1], logits(ids[:n])) < 1e-9 for n in (1, 2, 8, 9))
    assert quality.divergence(np.log([1, 1]), np.log([3, 1])) == pytest.approx(np.log(4 / 3) / 2)


def test_every_single_operator_case_is_a_model_and_a_wrong_result_does_not_count(script, monkeypatch, capsys):
    operators = script("operators")
    assert len({(case.name, str(case)) for case in operators.all_cases() if case.model()}) == len(operators.all_cases())
    monkeypatch.setattr(
        sys, "argv", ["operators.py", "TOPK_V2 int8 128", "--seconds", "0.001", "--rounds", "1", "--all"]
    )
    assert operators.main() == 0 and "| TOPK_V2 | int8 128×8, 2 |" in capsys.readouterr().out
    monkeypatch.setattr(operators, "is_right", lambda *_: False)
    assert operators.main() == 1 and "| TOPK_V2" not in capsys.readouterr().out


@pytest.mark.slow
def test_the_gpu_benchmark_compares_with_pytorch_and_times_the_start(tmp_path):
    """PyTorch's CPU stands in for its card, where a replay does nothing and the captured result stays."""
    needs.require(find_spec("torch"), "it needs PyTorch")
    opencl.require()
    program = """if True:
        import contextlib, unittest.mock, torch, gpu

        def small(net, x):
            x = net.max_pool(net.convolve(x, 8, 3, 2, "RELU"))
            return net.classify(net.add(net.convolve(net.convolve(x, 0, 3, 1, "RELU6"), 8), x))

        gpu.ARCHITECTURES.clear()
        gpu.ARCHITECTURES["small"] = small
        torch.Tensor.cuda = torch.Tensor.clone
        torch.cuda.CUDAGraph, torch.cuda.graph = unittest.mock.Mock, contextlib.nullcontext
        gpu.main()
    """
    options = ["--batches", "2", "--seconds", "0.01", "--json", tmp_path / "f.json"]
    subprocess.run([sys.executable, "-c", program, *options], cwd=Path(__file__).parents[2] / "benchmarks", check=True)
    figures = json.loads((tmp_path / "f.json").read_text())
    [run], [start] = figures["runs"], figures["start_up"]
    assert (list(run["speedups"]), len(run["ms"]), start["model"]) == (["eager", "graph"], 5, "small")
    assert 0 < run["distance"] < 1e-5
