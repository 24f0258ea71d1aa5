"""docs/operators.md says what the registry does, and the registry has all that LiteRT runs."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import f32, single_op
from support.oracle import litert_interpreter

from nnkiln.formats import serialize

table = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_table.py")))


def test_the_page_is_current():
    assert table.PAGE.read_text(encoding="utf-8") == table.page(), "run: python tools/operator_table.py"


@pytest.mark.parametrize("name", table.missing("tflite"))
def test_litert_lacks_each_builtin_that_nnkiln_lacks(name):
    contents = serialize(single_op(name, [f32(1), f32(1)], f32(1)))
    with pytest.raises(ValueError, match="Didn't find op for builtin opcode"):
        litert_interpreter(contents, "BUILTIN")
