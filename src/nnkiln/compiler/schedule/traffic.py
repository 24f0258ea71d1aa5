"""What a kernel must do: its multiply-adds, and the bytes that it reads and writes if it touches each only once."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from nnkiln.compiler.ir import Buffer, Expr, Filter, Kernel, Map, Op, Role
from nnkiln.compiler.ir.kernels import is_plain_map
from nnkiln.compiler.ir.rewrite import loads, walk
from nnkiln.compiler.ir.statements import Write, expressions_in, statements_in
from nnkiln.graph.sizes import same, smaller


def multiply_adds(kernel: Kernel) -> int:
    """A filter knows its own. A plain Map has them where it sums products, as in a small or a 16-bit matrix product."""
    if not is_plain_map(kernel):
        return kernel.multiply_adds
    sums = (node.args[0] for node in walk(kernel.value) if node.op is Op.REDUCE and node.attr[0] is Op.ADD)
    terms = (term.args[0] if term.op is Op.CAST else term for term in sums)
    products = (term for term in terms if term.op is Op.MUL and all(map(loads, term.args)))
    return sum(math.prod(index.extent for index in product.variables) for product in products)


def operations(kernel: Map) -> int:
    """Roughly how many nodes the kernel evaluates in all, with a filter's multiply-adds."""

    def repeats(node: Expr, indices: Sequence[Expr]) -> int:
        depth = max((axis + 1 for axis, index in enumerate(indices) if index in node.variables), default=0)
        return math.prod(index.extent for index in {*indices[:depth], *node.variables})

    if isinstance(kernel, Filter):
        return kernel.multiply_adds + kernel.output.size * sum(1 for _ in walk(kernel.value))
    return kernel.output.size + sum(repeats(node, kernel.indices) for node in walk(kernel.value) if node.args)


def arithmetic_of(kernel: Kernel) -> str:
    """Which of a core's peaks its multiply-adds count against. Empty if it has none."""
    if not isinstance(kernel, Map) or same(multiply_adds(kernel), 0):
        return ""
    stages = kernel.schedule.stages if kernel.schedule else ()
    source = next((stage.input.buffer for stage in (kernel, *stages) if isinstance(stage, Filter)), None)
    source = source or kernel.reads()[0]
    return "float" if source.dtype.is_float else "int8" if source.bounds[1] - source.bounds[0] < 256 else "int16"


def is_fill(kernel: Kernel) -> bool:
    return is_plain_map(kernel) and kernel.value.op is Op.CONST


def bytes_moved(kernel: Kernel) -> tuple[int, int]:
    """In all, and of constants. A slice, or a look-up in a large table, counts for the part that it can reach."""
    reads, buffers = list(_reads(kernel)), kernel.reads()
    constants = _bytes([buffer for buffer in buffers if buffer.role is Role.CONSTANT], reads)
    return _bytes(buffers, reads) + _bytes(kernel.writes(), _writes(kernel)), constants


def _bytes(buffers: list[Buffer], accesses: Iterable[tuple[Buffer, int]]) -> int:
    """A buffer without known accesses, such as packed weights, counts whole."""
    elements: Counter[Buffer] = Counter()
    for buffer, count in accesses:
        elements[buffer] += count
    outside = (buffer for buffer in set(buffers) if buffer.role is not Role.SCRATCH)
    return sum(smaller(elements.get(buffer, buffer.size), buffer.size) * buffer.element_bytes for buffer in outside)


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
        return value.span[1] - value.span[0] + 1

    ranges = (span(variable if variable.type.is_integer else offset) for variable in offset.variables)
    return smaller(span(offset), math.prod(ranges))
