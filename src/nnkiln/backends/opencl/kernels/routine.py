"""A Routine runs in one work-item, unless it is a nest of loops whose rounds are independent."""

from collections.abc import Sequence

from nnkiln.backends.opencl.kernels.elementwise import spread
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Expr, Routine
from nnkiln.compiler.ir.rewrite import stride_along
from nnkiln.compiler.ir.statements import For, Statement, When, Write
from nnkiln.graph.sizes import is_long, typical

_ROUNDS_OF_A_WHILE = 8  # a guess: most are the depth of a heap


def generate_routine(kernel: Routine, writer: KernelWriter) -> KernelCode:
    indices, body = independent_loops(kernel)
    values, groups, items = spread([index.extent for index in indices], writer)
    for index, value in zip(indices, values, strict=True):
        writer.known[index] = writer.value(value)
    writer.routine(body)
    return writer.finish("routine", groups, items)


def serial_statements(kernel: Routine) -> int:
    """About how many statements one work-item runs."""

    def count(statement: Statement) -> int:
        if isinstance(statement, For):
            return statement.index.extent * sum(map(count, statement.body))
        if isinstance(statement, When):
            return 1 + (_ROUNDS_OF_A_WHILE if statement.repeats else 1) * sum(map(count, statement.body))
        return 1

    return sum(map(count, independent_loops(kernel)[1]))


def independent_loops(kernel: Routine) -> tuple[list[Expr], Sequence[Statement]]:
    """The loops around a lone write that never hits an element twice, and what is inside them."""
    indices, body = [], kernel.body
    while len(body) == 1 and isinstance(body[0], For):
        indices.append(body[0].index)
        body = body[0].body
    if len(body) != 1 or not isinstance(body[0], Write) or body[0].buffer in kernel.reads():
        return [], kernel.body
    axes, reach = [(abs(stride_along(body[0].offset, index) or 0), index.extent) for index in indices], 0
    for stride, extent in sorted(axes, key=lambda axis: typical(axis[0])):
        if is_long(extent) and stride <= reach:
            return [], kernel.body
        reach += stride * (extent - 1)
    return indices, body
