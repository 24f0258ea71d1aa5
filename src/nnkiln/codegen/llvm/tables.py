"""Looks a vector of indices up in a table of bytes with shuffles, several times faster than lane by lane."""

from functools import lru_cache

import numpy as np

from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.function import KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Buffer, Expr


def is_table_lookup(load: Expr, isa: Isa) -> bool:
    table: Buffer = load.attr
    is_small = table.source is not None and table.element_bytes == 1 and table.size <= 256
    return isa.lookup_lanes > 0 and is_small and len(load.args) == 1


def look_up(function: KernelFunction, table: Buffer, indices: Value) -> Value:
    b, isa, lanes = function.b, function.isa, indices.lanes
    pointer = function.pointer(_arranged(table, isa))
    width = isa.lookup_lanes
    narrow = b.shuffle(indices, [lane % lanes for lane in range(max(lanes, width))])
    return b.shuffle(b.concatenate([isa.look_up(b, pointer, part) for part in b.split(narrow, width)]), range(lanes))


@lru_cache(maxsize=8)  # so that the pixels of a tile share one copy
def _arranged(table: Buffer, isa: Isa) -> Buffer:
    assert table.data is not None
    return Buffer.constant(isa.arrange_table(np.pad(table.data.view(np.uint8), (0, 256 - table.size))))
