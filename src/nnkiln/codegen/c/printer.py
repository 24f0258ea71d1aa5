"""Prints the body of one C function. Each node gets a name of its own, and is computed once in a scope."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import count

from nnkiln.codegen.c import arithmetic
from nnkiln.codegen.c.dialect import Dialect
from nnkiln.compiler.ir import Buffer, Expr, Op, Type, const, identity_of, loop_index, variable
from nnkiln.compiler.ir.expr import Bounds
from nnkiln.compiler.ir.rescaling import expand_rescale
from nnkiln.compiler.ir.rewrite import walk
from nnkiln.compiler.ir.statements import Assign, For, Statement, When, Write, statements_in
from nnkiln.compiler.ir.sums import in_blocks, is_long_sum
from nnkiln.graph import DType
from nnkiln.graph.sizes import constant_term, is_long, is_symbolic


class Printer(ABC):
    """A target says where buffers are and how a run fails. Names depend only on the order of printing."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.lines: list[str] = []
        self.known: ChainMap[Expr, str] = ChainMap()  # the name of each node that is in scope
        self._numbers, self._depth = count(), 1

    @abstractmethod
    def pointer(self, buffer: Buffer, *, writes: bool = False) -> str:
        """The name of a pointer to the buffer's elements."""

    @abstractmethod
    def failure(self, problem: str) -> str:
        """A statement that makes the run end in an error after this kernel."""

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def fresh_name(self) -> str:
        return f"v{next(self._numbers)}"

    def declare(self, type: Type, text: str) -> str:
        name = self.fresh_name()
        self.line(f"{self.dialect.type_name(type)} {name} = {text};")
        return name

    def variable(self, type: Type, text: str, bounds: Bounds | None = None) -> Expr:
        """A new variable that starts as the C expression `text`."""
        result = variable(type, bounds)
        self.known[result] = self.declare(type, text)
        return result

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed within is forgotten afterwards, since memory or a variable may then change."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth += 1
        with self.scope():
            yield
        self._depth -= 1
        self.line("}")

    def repeating(self) -> AbstractContextManager[None]:
        return self.block("for (;;)")

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        is_certain = condition.op is Op.CONST and condition.attr
        with self.scope() if is_certain else self.block(f"if ({self.value(condition)})"):
            yield

    @contextmanager
    def loop(self, index: Expr | int) -> Iterator[Expr]:
        """Over a loop index, or over a new one of the given extent."""
        index = index if isinstance(index, Expr) else loop_index(index)
        name, kind = self.fresh_name(), self.dialect.type_name(Type.I32)
        header = f"for ({kind} {name} = 0; {name} < {self.value(const(index.extent))}; ++{name})"
        with self.block(header) if is_long(index.extent) else self.scope():
            self.known[index] = name if is_long(index.extent) else "0"
            yield index

    def value(self, node: Expr) -> str:
        """A name or a literal."""
        if node.op is Op.CONST:
            return self.dialect.literal(node.attr, node.type)
        name = self.known.get(node)
        if name is None:
            name = self.known[node] = self._compute(node)
        return name

    def hoist_reductions(self, root: Expr) -> None:
        """Compute each reduction whose indices all have values by now. A C compiler would not move a whole loop."""
        for node in walk(root):
            if node.op is Op.REDUCE and self.can_compute(node):
                self.value(node)

    def can_compute(self, node: Expr) -> bool:
        return all(free in self.known for free in node.variables)

    def offset(self, node: Expr) -> str:
        """With its constant apart, which an instruction can absorb."""
        displacement = constant_term(node.attr[1]) if node.op is Op.LINEAR else 0
        if not displacement or node.type.limits in (node.bounds, (node - displacement).bounds):
            return self.value(node)
        return f"{self.value(node - displacement)} {'-' if displacement < 0 else '+'} {abs(displacement)}"

    def element(self, buffer: Buffer, pointer: str, offset: str) -> str:
        return self.dialect.load_half(pointer, offset) if buffer.dtype is DType.FLOAT16 else f"{pointer}[{offset}]"

    def load(self, node: Expr) -> str:
        text = self.element(node.attr, self.pointer(node.attr), self.offset(node.args[0]))
        return self.declare(node.type, f"{self.value(node.args[1])} ? {text} : 0" if len(node.args) > 1 else text)

    def store(self, buffer: Buffer, offset: Expr, value: Expr) -> None:
        pointer, place, element = self.pointer(buffer, writes=True), self.offset(offset), self.value(value)
        if buffer.dtype is DType.FLOAT16:
            self.line(f"{self.dialect.store_half(pointer, place, element)};")
        else:
            self.line(f"{pointer}[{place}] = ({self.dialect.element_name(buffer.dtype)}){element};")

    def accumulate(self, total: str, combine: Op, term: Expr) -> None:
        self.line(f"{total} = {arithmetic.combine(self.dialect, combine, term.type, total, self.value(term))};")

    @contextmanager
    def summing(self, total: str, combine: Op, is_long: bool) -> Iterator[Callable[[Expr], None]]:
        """Gives what adds a term to `total`. A sum `is_long` only in a general program: others come in blocks."""
        yield partial(self.accumulate, total, combine)

    def routine(self, body: Sequence[Statement]) -> None:
        for local in dict.fromkeys(s.local for s in statements_in(body) if isinstance(s, Assign)):
            self.known[local] = self.declare(local.type, "0")
        self._statements(body)

    def _statements(self, body: Iterable[Statement]) -> None:
        for statement in body:
            with self.scope():
                self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Assign(local, value):
                self.line(f"{self.known[local]} = {self.value(value)};")
            case Write(buffer, offset, value):
                self.store(buffer, offset, value)
            case For(index, body):
                with self.loop(index):
                    self._statements(body)
            case When(condition, body, repeats):
                with self.repeating() if repeats else self.scope():
                    with self.scope():
                        holds = self.value(condition)
                    with self.block(f"if ({holds})"):
                        self._statements(body)
                    if repeats:
                        self.line("else break;")

    def _compute(self, node: Expr) -> str:
        match node.op:
            case Op.LOAD:
                return self.load(node)
            case Op.RESCALE:
                return self.value(expand_rescale(node))
            case Op.REDUCE:
                return self._reduce(node)
            case Op.REQUIRE:
                self.line(f"if (!{self.value(node.args[0])}) {self.failure(node.attr)}")
                return self.value(node.args[1])
        assert node.op is not Op.VAR, "a variable is used outside its loop"
        names = []
        for arg in node.args:  # before Python 3.12, a comprehension takes a frame at every level
            names.append(self.value(arg))
        return self.declare(node.type, arithmetic.apply(self.dialect, node, names))

    def _reduce(self, node: Expr) -> str:
        (combine, indices), body = node.attr, node.args[0]
        needs_care = is_long_sum(combine, indices, body)
        if needs_care and not is_symbolic(*(index.extent for index in indices)):
            return self.value(in_blocks(indices, body))
        total = self.declare(node.type, self.value(identity_of(combine, node.type)))
        with self.summing(total, combine, needs_care) as add, ExitStack() as loops:
            for index in indices:
                self.hoist_reductions(body)
                loops.enter_context(self.loop(index))
            add(body)
        return total
