"""A Routine: scalar statements, one after another. Its locals live on the stack."""

from collections.abc import Sequence

from nnkiln.codegen.llvm.arithmetic import ELEMENTS
from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.maps import emit_row
from nnkiln.codegen.llvm.stores import store
from nnkiln.compiler.ir import Expr, Routine
from nnkiln.compiler.ir.rewrite import loads, stride_along
from nnkiln.compiler.ir.statements import Assign, For, Statement, When, Write, statements_in
from nnkiln.graph.sizes import is_long, is_one


def generate_routine(kernel: Routine, isa: Isa) -> KernelCode:
    function = KernelFunction(isa)
    b = function.b
    assigned = (statement.local for statement in statements_in(kernel.body) if isinstance(statement, Assign))
    slots = {local: b.local(ELEMENTS[local.type]) for local in dict.fromkeys(assigned)}

    def reading(outer: Evaluator, *expressions: Expr) -> Evaluator:
        """A scope that holds the present values of the locals in `expressions`."""
        scope = outer.scope()
        for local, slot in slots.items():
            if any(local in expression.variables for expression in expressions):
                scope.known[local] = b.load(slot, ELEMENTS[local.type])
        return scope

    def emit_block(body: Sequence[Statement], outer: Evaluator) -> None:
        for statement in body:
            emit(statement, outer)

    def emit(statement: Statement, outer: Evaluator) -> None:
        def evaluate(value: Expr) -> Value:
            return reading(outer, value).value(value)

        match statement:
            case Assign(local, value):
                b.store(slots[local], evaluate(value))
            case Write(buffer, offset, value):
                store(reading(outer, offset, value), buffer, offset, value)
            case For(index, (Write(_, offset, value) as write,)) if isa.lanes > 1 and _fills_a_row(index, write):
                emit_row(reading(outer, offset, value), (index, write), isa.lanes)
            case For(index, body):
                b.for_each(0, index.extent, lambda counter: emit_block(body, outer.scope({index: counter})))
            case When(condition, body, repeats=True):
                b.repeat_while(lambda: evaluate(condition), lambda: emit_block(body, outer))
            case When(condition, body):
                b.when(evaluate(condition), lambda: emit_block(body, outer))

    emit_block(kernel.body, Evaluator(function))
    return function.finish("routine", items=1, cycles=0)


def _fills_a_row(index: Expr, write: Write) -> bool:
    """With elements that do not depend on each other, and so can be written as vectors."""
    is_independent = all(load.attr is not write.buffer for load in loads(write.offset, write.value))
    return is_independent and is_long(index.extent) and is_one(stride_along(write.offset, index) or 0)
