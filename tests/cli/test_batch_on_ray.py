"""A real cluster of two workers on the loopback address. Ray starts slowly, so one script does all that needs it."""

import importlib.util
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.needs import require

SCRIPT = """
import os, signal, sys
from pathlib import Path
import numpy as np
import nnkiln
from nnkiln import cli
from nnkiln.tools.batch import cluster
from nnkiln.tools.batch import scheduler

model, work, connect = sys.argv[1], cluster._work, cluster.connect

def watched(holder, items):
    Path(f"worker-{os.getpid()}").touch()
    if any(item.name == "in/090.png" for item in items) and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    assert not any(isinstance(item.content, str) for item in items)  # another machine has not our files
    return work(holder, items)

def also_a_task_of_the_users(address, cores):
    ray = connect(address, cores)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert ray.cluster_resources()["CPU"] == 2
    network, x = nnkiln.compile(model), np.arange(64, dtype=np.int8).reshape(1, 8, 8, 1)
    assert ray.get(ray.remote(lambda net: net.run(x)).remote(network))[0].tobytes() == network.run(x)[0].tobytes()
    return ray

cluster._work, cluster.connect, scheduler._CHUNK_BYTES = watched, also_a_task_of_the_users, 1000
cli.main(["batch", model, "in", "-o", "ray.jsonl", "--ray", "local", "--workers", "2"])
"""


@pytest.fixture(autouse=True)
def with_ray(monkeypatch):
    require(importlib.util.find_spec("ray"), "this needs Ray; `pip install 'nnkiln[ray]'`")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


@pytest.mark.slow
def test_an_address_without_a_cluster_is_refused_at_once(examples, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        files = examples / "digits_int8.tflite", examples / "digit.png", "-o", tmp_path / "out.csv"
        command = [sys.executable, "-m", "nnkiln", "batch", *files, "--ray", f"127.0.0.1:{deaf.getsockname()[1]}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 1 and "error: cannot use Ray at '127.0.0.1:" in result.stderr


@pytest.mark.slow
def test_ray_gives_the_local_bytes_though_a_worker_is_killed(command, examples, monkeypatch):
    Path("in").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (200, 12, 12), np.uint8)):
        Image.fromarray(pixels).save(f"in/{number:03}.png")
    Path("in/050.png").write_text("bad")
    model = examples / "digits_int8.tflite"
    command("batch", model, "in", "-o", "local.jsonl")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # short, as its sockets' paths must be
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        monkeypatch.setenv("HOME", scratch)
        result = subprocess.run([sys.executable, "-c", SCRIPT, model], capture_output=True, text=True, timeout=400)
        assert not list(Path(scratch).glob("ray/session_latest/logs/dashboard.*"))  # that server asks other hosts
    assert result.returncode == 0, result.stderr
    assert Path("killed").exists() and len(list(Path().glob("worker-*"))) >= 2
    assert Path("ray.jsonl").read_bytes().split(b"\n") == Path("local.jsonl").read_bytes().split(b"\n")
    assert "199 of 200 input(s) done" in result.stdout
