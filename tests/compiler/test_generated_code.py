import runpy
import sys
from pathlib import Path

from support.layers import conv

import nnkiln

TOOL = Path(__file__).parents[2] / "tools/generated_code.py"


def test_the_tool_writes_the_same_code_each_time(tmp_path, monkeypatch):
    nnkiln.save(conv("int8", (1, 8, 8, 16), (16, 3, 3, 16)), tmp_path / "layer.tflite")
    written = []
    for folder in (tmp_path / "before", tmp_path / "after"):
        monkeypatch.setattr(sys, "argv", ["", str(folder), str(tmp_path / "layer.tflite"), "--only", "avx2,i8mm,c"])
        runpy.run_path(str(TOOL), run_name="__main__")
        written.append({path.name: path.read_bytes() for path in (folder / "layer").iterdir()})
    assert written[0] == written[1]
    assert b"pmadd" in written[0]["avx2.1.ll"] and b"mmla" in written[0]["i8mm.4.ll"] and "c.model.c" in written[0]
