"""The statements of a scalar routine, and a builder for them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

from nnkiln.compiler.ir.buffers import Buffer
from nnkiln.compiler.ir.expr import Bounds, Expr, Type, Value, const, loop_index, variable
from nnkiln.compiler.ir.views import View
from nnkiln.graph.frozen import frozen


@frozen(eq=False)
class Assign:
    local: Expr
    value: Expr


@frozen(eq=False)
class Write:
    buffer: Buffer
    offset: Expr
    value: Expr


@frozen(eq=False)
class For:
    index: Expr
    body: tuple["Statement", ...]


@frozen(eq=False)
class When:
    """Run `body` if `value` is true, and again while it stays true if `repeats`."""

    value: Expr
    body: tuple["Statement", ...]
    repeats: bool = False
    rounds: float = 1  # of the body, on average: only for estimates


Statement: TypeAlias = Assign | Write | For | When


def statements_in(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | When):
            yield from statements_in(statement.body)


def expressions_in(body: Iterable[Statement]) -> Iterator[Expr]:
    for statement in statements_in(body):
        if isinstance(statement, Write):
            yield statement.offset
        if not isinstance(statement, For):
            yield statement.value


def rewrite_statements(
    body: Iterable[Statement], change: Callable[[Expr], Expr], renamed: Mapping[Buffer, Buffer]
) -> tuple[Statement, ...]:
    def rewritten(statement: Statement) -> Statement:
        match statement:
            case Assign(local, value):
                return Assign(local, change(value))
            case Write(buffer, offset, value):
                return Write(renamed.get(buffer, buffer), change(offset), change(value))
            case For():
                return replace(statement, body=rewrite_statements(statement.body, change, renamed))
            case When():
                inner = rewrite_statements(statement.body, change, renamed)
                return replace(statement, value=change(statement.value), body=inner)

    return tuple(map(rewritten, body))


class RoutineBuilder:
    """Each statement evaluates its expressions afresh: keep a value in a `local` to read it after a write."""

    def __init__(self) -> None:
        self.body: list[Statement] = []

    def local(self, value: Value, bounds: Bounds | None = None) -> Expr:
        """A variable that starts as `value`. Whatever is assigned to it must provably lie within `bounds`."""
        local = variable(const(value).type, bounds)
        self.assign(local, value)
        return local

    def assign(self, local: Expr, value: Value) -> None:
        value = const(value, local.type)
        value.keep_within(*local.span)
        self.body.append(Assign(local, value))

    def store(self, view: View, indices: Sequence[Value], value: Value) -> None:
        self.body.append(Write(view.buffer, view.offset_of(indices), const(value, view.type)))

    @contextmanager
    def loop(self, extent: int) -> Iterator[Expr]:
        assert extent > 0
        index = loop_index(extent)
        with self._nested(lambda body: For(index, body)):
            yield index

    @contextmanager
    def when(self, condition: Expr, rounds: float = 1) -> Iterator[None]:
        with self._nested(lambda body: When(const(condition, Type.BOOL), body, rounds=rounds)):
            yield

    @contextmanager
    def repeat_while(self, condition: Expr, rounds: float = 1) -> Iterator[None]:
        with self._nested(lambda body: When(const(condition, Type.BOOL), body, repeats=True, rounds=rounds)):
            yield

    @contextmanager
    def _nested(self, wrap: Callable[[tuple[Statement, ...]], Statement]) -> Iterator[None]:
        outer, self.body = self.body, []
        yield
        outer.append(wrap(tuple(self.body)))
        self.body = outer
