import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from nnapi.models import F32, Net, compiled, fails, floats

from nnkiln import nnapi


def two_layers():
    """The first operation becomes several operators, since the graph's convolution has its channels last."""
    net = Net()
    x = net.op("CONV_2D", [net.input(F32, 1, 2, 4, 4), floats(3, 1, 1, 2), floats(3), 1, 1, 1, 0, True], F32)
    return net.finish(net.op("SOFTMAX", [x, 1.0], nnapi.OperandType(F32, (1, 3, 4, 4))))


def test_rows_name_the_operations(device):
    execution = nnapi.Execution(compiled(two_layers(), device))
    with fails("BAD_DATA", "input 0 has not been set"):
        execution.profile()
    execution.set_input(0, floats(1, 2, 4, 4))
    profile = execution.profile(runs=2)
    assert {str(operator) for row in profile for operator in row.operators} == {"CONV_2D 0", "SOFTMAX 1"}
    assert sum(row.multiply_adds for row in profile) == 16 * 3 * 2
    execution.set_output(0, y := np.zeros((1, 3, 4, 4), np.float32))
    execution.compute()
    np.testing.assert_allclose(y.sum(axis=-1), 1, rtol=1e-5)


def test_a_folder_that_cannot_be_written_fails_no_execution(tmp_path, monkeypatch, capsys):
    expected = compiled(two_layers()).run(floats(1, 2, 4, 4))
    (tmp_path / "file").touch()
    monkeypatch.setenv("NNKILN_NNAPI_PROFILE", str(tmp_path / "file"))
    execution = nnapi.Execution(compiled(two_layers()))
    execution.set_input(0, floats(1, 2, 4, 4))
    execution.set_output(0, y := np.zeros((1, 3, 4, 4), np.float32))
    execution.compute()
    np.testing.assert_array_equal(y, expected[0])
    assert "NNKILN_NNAPI_PROFILE" in capsys.readouterr().err


@pytest.mark.slow
def test_a_c_program_is_profiled_unchanged(nn, tmp_path):
    host, folder = tmp_path / "host", tmp_path / "profiles"
    subprocess.run(
        ["cc", Path(__file__).with_name("host.c"), f"-I{nn.path.parent}", "-pthread", "-ldl", "-o", host], check=True
    )
    environment = {"NNKILN_CACHE_MB": "0", "NNKILN_NNAPI_PROFILE": str(folder)}
    result = subprocess.run([host, nn.path, "once"], env=environment, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    page, trace, table = sorted(folder.iterdir())
    assert "NEG 0" in page.read_text() and "NEG 0" in table.read_text()
    slices = {event["name"]: event for event in json.loads(trace.read_text())["traceEvents"]}
    assert slices["run"]["args"]["runs"] == 1000
    assert slices["NEG 0"]["args"]["shapes"] == "2 -> 2"
