"""A Routine: scalar statements, one after another. Its locals stay in registers, through loops and branches too."""

from collections.abc import Sequence
from typing import TypeAlias

from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.maps import emit_row
from nnkiln.codegen.llvm.stores import store
from nnkiln.compiler.ir import Expr, Op, Routine
from nnkiln.compiler.ir.rewrite import loads, stride_along
from nnkiln.compiler.ir.statements import Assign, For, Statement, When, Write, statements_in
from nnkiln.graph.sizes import at_most, is_long, is_one

_Locals: TypeAlias = dict[Expr, Value]  # one that is made within a loop or a branch ends with it


def generate_routine(kernel: Routine, isa: Isa, lanes: Lanes | None = None) -> KernelCode:
    """With `lanes`, a local or a store that depends on their index is a vector."""
    function = KernelFunction(isa)
    _emit_block(kernel.body, Evaluator(function, lanes), {})
    return function.finish("routine", items=1, cycles=0)


def _reading(outer: Evaluator, values: _Locals) -> Evaluator:
    scope = outer.scope()
    scope.known.update(values.items())
    return scope


def _emit_block(body: Sequence[Statement], outer: Evaluator, values: _Locals) -> _Locals:
    for statement in body:
        match statement:
            case Assign(local, value):
                scope = _reading(outer, values)
                values[local] = scope.vector(value) if scope.is_vector(local) else scope.value(value)
                if value.op is Op.LINEAR and local in value.args and any(term.op is Op.MUL for term in value.args):
                    values[local] = outer.b.accumulated(values[local])
            case Write(buffer, offset, value):
                scope = _reading(outer, values)
                scope.lanes = scope.lanes if scope.is_vector(offset) else None
                store(scope, buffer, offset, value)
            case For(index, (Write() as write,)) if outer.function.isa.lanes > 1 and _fills_a_row(index, write):
                emit_row(_reading(outer, values), (index, write), outer.function.isa.lanes)
            case For() | When():
                values |= _emit_nested(statement, outer, values)
    return values


def _emit_nested(statement: For | When, outer: Evaluator, values: _Locals) -> _Locals:
    """Returns the locals that it changes."""
    assigned = (inner.local for inner in statements_in(statement.body) if isinstance(inner, Assign))
    b, changed = outer.b, [local for local in dict.fromkeys(assigned) if local in values]
    before = [values[local] for local in changed]

    def holding(current: Sequence[Value]) -> _Locals:
        return values | dict(zip(changed, current, strict=True))

    def emit_body(current: Sequence[Value], scope: Evaluator = outer) -> list[Value]:
        after = _emit_block(statement.body, scope, holding(current))
        return [after[local] for local in changed]

    if isinstance(statement, For):
        index = statement.index
        after = b.loop(0, index.extent, lambda at, current: emit_body(current, outer.scope({index: at})), before)
    elif statement.repeats:
        b.expect(statement.rounds)
        after = b.iterate(lambda current: _reading(outer, holding(current)).value(statement.value), emit_body, before)
    else:
        holds = _reading(outer, values).value(statement.value)
        b.expect(statement.rounds)
        after = b.choose(holds, lambda: emit_body(before), lambda: before)
    return dict(zip(changed, after, strict=True))


def _fills_a_row(index: Expr, write: Write) -> bool:
    """With elements that do not depend on each other, and so can be written as vectors."""
    own = (load.args[0] - write.offset for load in loads(write.offset, write.value) if load.attr is write.buffer)
    is_independent = all(
        gap.is_number and (at_most(index.extent, -gap.attr) or at_most(index.extent, gap.attr)) for gap in own
    )
    return is_independent and is_long(index.extent) and is_one(stride_along(write.offset, index) or 0)
