"""`frozen` classes behave as frozen dataclasses do."""

import sys
from dataclasses import dataclass, field, replace

import pytest

from nnkiln.graph.frozen import frozen


@pytest.mark.parametrize("define", [frozen, lambda *cls, **options: dataclass(*cls, frozen=True, **options)])
def test_equality_hashes_and_text(define):
    @define
    class Point:
        x: float
        note: str = field(default="", compare=False)

    @define
    class Named(Point):
        def __repr__(self):
            return "mine"

    @define(eq=False, kw_only=True)
    class Thing:
        x: int

    nan = float("nan")
    assert Point(1, "a") == replace(Point(2), x=1) != Point(2)
    assert Point(nan) == Point(nan) or (define is not frozen and sys.version_info >= (3, 13))  # `dataclass` changed
    assert Point(1) != Named(1)
    assert hash(Point(1, "a")) == hash(Point(1))
    assert len({Point(1), Point(1), Thing(x=1), Thing(x=1)}) == 3
    assert (repr(Point(1)).rpartition(".")[2], repr(Named(1))) == ("Point(x=1, note='')", "mine")
    with pytest.raises(TypeError):
        Thing(1)
