"""Programs as text that reads like Python, for people. Nothing parses it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from nnkiln.compiler.ir.buffers import Buffer, Role
from nnkiln.compiler.ir.expr import Expr, Op
from nnkiln.compiler.ir.kernels import Filter, If, Kernel, Map, Program, Step, While
from nnkiln.compiler.ir.rewrite import walk
from nnkiln.compiler.ir.statements import Assign, For, Statement, When, Write
from nnkiln.compiler.ir.views import View
from nnkiln.graph.sizes import is_long, is_one, same

_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FLOOR_DIV: "//", Op.MOD: "%", Op.AND: "&", Op.OR: "|",
    Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>", Op.LT: "<", Op.LE: "<=", Op.EQ: "==",
}  # fmt: skip
_PREFIXES = {Role.INPUT: "in", Role.OUTPUT: "out", Role.STATE: "state", Role.CONSTANT: "const", Role.SCRATCH: "ring"}
_LONGEST_INLINE = 70  # characters; a longer part of an expression gets a line of its own


def format_program(program: Program) -> str:
    printer = _Printer()
    steps = list(printer.steps(program.steps))
    buffers = (
        f"{name}: {buffer.dtype}[{buffer.size}]{f'  # {buffer.name!r}' if buffer.name else ''}"
        for buffer, name in printer.buffers.items()
    )
    return "\n".join([*buffers, *steps])


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


class _Printer:
    def __init__(self) -> None:
        self.buffers: dict[Buffer, str] = {}
        self._variables: dict[Expr, str] = {}
        self._counts: Counter[str] = Counter()

    def steps(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, If):
                yield f"if {self._buffer(step.condition)}:"
                yield from _indented(self.steps(step.then))
                yield "else:"
                yield from _indented(self.steps(step.otherwise))
            elif isinstance(step, While):
                yield "while True:"
                yield from _indented(self.steps(step.test))
                yield f"    if not {self._buffer(step.condition)}: break"
                yield from _indented(self.steps(step.body))
            else:
                operators = ", ".join(f"{origin.name!r} (operator {origin.index})" for origin in step.origins)
                reads, writes = (
                    ", ".join(map(self._buffer, dict.fromkeys(end))) for end in (step.reads(), step.writes())
                )
                how = f" as {type(step.schedule).__name__}" if isinstance(step, Map) and step.schedule else ""
                heading = f"{self._fresh('kernel ')}: {type(step).__name__}({reads}) -> {writes}{how}"
                yield f"{heading}  # {operators}" if operators else heading
                yield from _indented(self._kernel(step))

    def _kernel(self, kernel: Kernel) -> Iterator[str]:
        self._variables.clear()
        self._counts["i"] = self._counts["v"] = 0
        if not isinstance(kernel, Map):
            return self._statements(kernel.body)
        return chain.from_iterable(map(self._map, (kernel.schedule and kernel.schedule.stages) or [kernel]))

    def _map(self, kernel: Map) -> Iterator[str]:
        if kernel.output.buffer not in kernel.writes():  # an early part of a filter that a back end has split
            return iter(())
        body = []
        loops = self._loops([index for index in kernel.indices if is_long(index.extent)])
        if isinstance(kernel, Filter):
            self._variables[kernel.accumulator] = "total"
            window = kernel.window
            body.append(
                f"total = from_partial_sums({self._buffer(kernel.reads()[0])})"
                if kernel.input.buffer not in kernel.reads()
                else f"total = filter({self._view(kernel.input)} - {kernel.input_zero_point}, "
                f"{self._view(kernel.weights)}, "
                f"stride={window.stride}, dilation={window.dilation}, padding={window.padding})"
            )
        body += self._statements([Write(kernel.output.buffer, kernel.offset, kernel.value)])
        return iter([f"{loops}:", *_indented(body)] if loops else body)

    def _statements(self, body: Sequence[Statement]) -> Iterator[str]:
        for statement in body:
            lines: list[str] = []
            match statement:
                case Assign(local, value):
                    last = f"{self._variable(local, 'v')} = {self._expression(value, lines)}"
                case Write(buffer, offset, value):
                    target = f"{self._buffer(buffer)}[{self._expression(offset, lines)}]"
                    last = f"{target} = {self._expression(value, lines)}"
                case For(index):
                    last = f"{self._loops([index])}:"
                case When(value, _, repeats):
                    last = f"{'while' if repeats else 'if'} {self._expression(value, lines)}:"
            yield from (*lines, last)
            if isinstance(statement, For | When):
                yield from _indented(self._statements(statement.body))

    def _expression(self, root: Expr, lines: list[str]) -> str:
        """Parts that are long or used twice are named in `lines`, each as a function of any reduction's indices."""
        nodes = list(walk(root))
        uses = Counter(arg for node in nodes for arg in node.args)
        texts: dict[Expr, str] = {}
        for node in nodes:
            text = texts[node] = self._node(node, [texts[arg] for arg in node.args])
            if node.args and node is not root and (uses[node] > 1 or len(text) > _LONGEST_INLINE):
                inner = sorted(map(self._variable, node.variables - root.variables))
                texts[node] = self._fresh("v") + (f"({', '.join(inner)})" if inner else "")
                lines.append(f"{texts[node]} = {text}")
        return texts[root]

    def _node(self, node: Expr, args: Sequence[str]) -> str:
        grouped = [
            f"({text})" if (arg.op in _INFIX or arg.op is Op.LINEAR) and " " in text.replace(", ", "") else text
            for arg, text in zip(node.args, args, strict=True)
        ]
        match node.op:
            case Op.CONST:
                return str(node.type.numpy.type(node.attr))
            case Op.SIZE:
                return str(node.attr)
            case Op.VAR:
                return self._variable(node)
            case Op.LOAD:
                return f"{self._buffer(node.attr)}[{' if '.join(args)}]"
            case Op.LINEAR:
                factors, constant = node.attr
                terms = [text if is_one(k) else f"{k}*{text}" for k, text in zip(factors, grouped, strict=True)]
                terms += [] if same(constant, 0) else [str(constant)]
                return " + ".join(terms).replace("+ -1*", "- ").replace("+ -", "- ")
            case Op.CAST:
                return f"{node.type.value}({args[0]})"
            case Op.BITCAST:
                return f"bits_as_{node.type.value}({args[0]})"
            case Op.RESCALE:
                factors = node.attr.factors
                factor = f"{factors.flat[0]:.9g}" if factors.size == 1 else f"factors[{args[1]}]"
                return f"rescale({args[0]}, {factor}, {node.attr.rounding.name})"
            case Op.REDUCE:
                name = "sum" if node.attr[0] is Op.ADD else node.attr[0].name.lower()
                return f"{name}({args[0]} {self._loops(node.attr[1])})"
            case Op.REQUIRE:
                return f"checked({args[1]}, {args[0]}, {node.attr!r})"
        if node.op in _INFIX:
            return f" {_INFIX[node.op]} ".join(grouped)
        return f"{node.op.name.lower()}({', '.join(args)})"

    def _loops(self, indices: Iterable[Expr]) -> str:
        ranges = [f"{self._variable(index)} < {index.extent}" for index in indices]
        return f"for {', '.join(ranges)}" if ranges else ""

    def _view(self, view: View) -> str:
        return f"{self._buffer(view.buffer)} as {list(view.shape)}"

    def _buffer(self, buffer: Buffer) -> str:
        if buffer not in self.buffers:
            self.buffers[buffer] = self._fresh(_PREFIXES.get(buffer.role, "t"))
        return self.buffers[buffer]

    def _variable(self, variable: Expr, prefix: str = "i") -> str:
        if variable.bounds == (0, 0) and variable.type.is_integer:
            return "0"
        if variable not in self._variables:
            self._variables[variable] = self._fresh(prefix)
        return self._variables[variable]

    def _fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"
