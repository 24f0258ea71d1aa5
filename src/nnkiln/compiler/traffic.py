"""How many bytes a kernel must read and write, if it touches each element only once."""

import math
from collections import Counter
from collections.abc import Iterator

from nnkiln.compiler.ir import Buffer, Expr, Filter, Kernel, Map, Role
from nnkiln.compiler.ir.rewrite import loads
from nnkiln.compiler.ir.statements import Write, expressions_in, statements_in


def bytes_moved(kernel: Kernel) -> int:
    """A slice, or a look-up in a large table, counts for the part that it can reach."""
    return _bytes(kernel.reads(), _reads(kernel)) + _bytes(kernel.writes(), _writes(kernel))


def _bytes(buffers: list[Buffer], accesses: Iterator[tuple[Buffer, int]]) -> int:
    """A buffer without known accesses, such as packed weights, counts whole."""
    elements: Counter[Buffer] = Counter()
    for buffer, count in accesses:
        elements[buffer] += count
    outside = (buffer for buffer in set(buffers) if buffer.role is not Role.SCRATCH)
    return sum(min(elements.get(buffer, buffer.size), buffer.size) * buffer.element_bytes for buffer in outside)


def _reads(kernel: Kernel) -> Iterator[tuple[Buffer, int]]:
    if isinstance(kernel, Filter):
        yield kernel.input.buffer, kernel.input.size
    for load in loads(kernel.value) if isinstance(kernel, Map) else loads(*expressions_in(kernel.body)):
        yield load.attr, _distinct(load.args[0])


def _writes(kernel: Kernel) -> Iterator[tuple[Buffer, int]]:
    if isinstance(kernel, Map):
        yield kernel.output.buffer, kernel.output.size
    else:
        yield from ((s.buffer, _distinct(s.offset)) for s in statements_in(kernel.body) if isinstance(s, Write))


def _distinct(offset: Expr) -> int:
    """The most values that `offset` can take."""

    def span(value: Expr) -> int:
        return value.bounds[1] - value.bounds[0] + 1

    ranges = (span(variable if variable.type.is_integer else offset) for variable in offset.variables)
    return min(span(offset), math.prod(ranges))
