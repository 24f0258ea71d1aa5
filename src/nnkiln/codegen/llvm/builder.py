"""Writes LLVM IR as text. That is several times quicker than building objects, and equal kernels are equal strings.

No optimisation pass runs on the result, not even strength reduction: loops carry their values in phi nodes from the
start, and the hot ones step their own pointers.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from nnkiln.graph.sizes import constant_term, is_symbolic

INDEX = "i64"  # the type of loop counters and address arithmetic

_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}


class Value:
    __slots__ = ("element", "lanes", "text", "type")

    def __init__(self, element: str, lanes: int, text: str) -> None:
        self.element = element  # an LLVM scalar type
        self.lanes = lanes  # 1 for a scalar
        self.text = text
        self.type = vector_type(element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _SUFFIXES

    @property
    def suffix(self) -> str:
        """The type as it is spelled in an intrinsic's name."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _SUFFIXES.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


@cache
def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def element_bits(element: str) -> int:
    return int(_SUFFIXES.get(element, element)[1:])


@cache
def element_of(dtype: np.dtype[np.generic]) -> str:
    """The type in memory. Signedness is a property of instructions, and a bool is a byte."""
    return {2: "half", 4: "float", 8: "double"}[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"


def _literal(element: str, number: float) -> str:
    if element in _SUFFIXES:
        return "0x" + struct.pack(">d", np.float32(number) if element == "float" else number).hex()
    return ("true" if number else "false") if element == "i1" else str(int(number))


def constant(element: str, number: float, lanes: int = 1) -> Value:
    literal = _literal(element, number)
    return Value(element, lanes, literal if lanes == 1 else f"splat ({element} {literal})")


def constant_vector(element: str, numbers: Sequence[float]) -> Value:
    return Value(element, len(numbers), f"<{', '.join(f'{element} {_literal(element, n)}' for n in numbers)}>")


@lru_cache(maxsize=256)
def _mask(picks: tuple[int, ...]) -> str:
    return f"<{len(picks)} x i32> <{', '.join('i32 poison' if pick < 0 else f'i32 {pick}' for pick in picks)}>"


def index(number: "int | Value", element: str = INDEX) -> Value:
    return number if isinstance(number, Value) else Value(element, 1, str(number))


class Builder:
    """The body of one function, for any machine. An `Isa` may bring a subclass."""

    index_type = INDEX  # as wide as an address
    has_float_extremes = False  # see `Isa`

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}  # all that the module must have for this function's sake
        self.elements: set[str] = set()  # the types that it computes in
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._block = "entry"
        self.load_size: Callable[[int], Value]  # in a kernel: gives a size that comes at run time
        self._halves: dict[Value, tuple[Value, Value]] = {}

    def body(self) -> str:
        return f"entry:\n{self.instructions()}"

    def instructions(self) -> str:
        """The body but for the label of its first block, so that more may go before it."""
        return "\n".join([*self._prologue, *self._lines])

    def emit(self, element: str, lanes: int, instruction: str, *, at_entry: bool = False) -> Value:
        self._count += 1
        self.elements.add(element)
        name = f"%v{self._count}"
        (self._prologue if at_entry else self._lines).append(f"{name} = {instruction}")
        return Value(element, lanes, name)

    def statement(self, instruction: str) -> None:
        self._lines.append(instruction)

    def prologue_statement(self, instruction: str) -> None:
        self._prologue.append(instruction)

    def fresh_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def number(self, number: Any, element: str | None = None, lanes: int = 1) -> Value:
        """A value as it is; or a constant or a run-time size, by default as an index."""
        if isinstance(number, Value):
            return number
        if not is_symbolic(number):
            return constant(element or self.index_type, number, lanes)
        return self.splat(self.convert("trunc", self.load_size(number), element or self.index_type), lanes)

    def binary(self, operation: str, a: Value, b: Value | float) -> Value:
        other = b if isinstance(b, Value) else self.number(b, a.element, a.lanes)
        return self.emit(a.element, a.lanes, f"{operation} {a.type} {a.text}, {other.text}")

    def compare(self, predicate: str, a: Value, b: Value | float) -> Value:
        other = b if isinstance(b, Value) else self.number(b, a.element, a.lanes)
        return self.emit("i1", a.lanes, f"{'fcmp' if a.is_float else 'icmp'} {predicate} {a}, {other.text}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def accumulated(self, total: Value) -> Value:
        """A running sum of products. Where passes run, a subclass keeps them from reordering its terms."""
        return total

    def expect(self, rounds: float) -> None:
        """How often the body of the next branch or open loop runs each time, for a subclass that estimates cycles."""

    def frozen(self, value: Value) -> Value:
        """With some value in each idle lane, so that a branch may depend on them."""
        return self.emit(value.element, value.lanes, f"freeze {value}")

    def opaque(self, value: Value) -> Value:
        """The same value in the same register, but LLVM no longer knows how it came about. Vectors only on Arm."""
        call = f'call {value.type} asm "", "={"r" if value.lanes == 1 else "w"},0"({value}) nounwind memory(none)'
        return self.emit(value.element, value.lanes, call)

    def convert(self, operation: str, value: Value, element: str) -> Value:
        if element == value.element:
            return value
        return self.emit(element, value.lanes, f"{operation} {value} to {vector_type(element, value.lanes)}")

    def bitcast(self, value: Value, element: str) -> Value:
        if element == value.element:
            return value
        lanes = value.lanes * element_bits(value.element) // element_bits(element)
        return self.emit(element, lanes, f"bitcast {value} to {vector_type(element, lanes)}")

    def call(self, name: str, element: str, lanes: int, *args: Value) -> Value:
        """Call an intrinsic. `element` may be "void"."""
        result = vector_type(element, lanes)
        self.declarations[f"declare {result} @{name}({', '.join([arg.type for arg in args])})"] = None
        return self.call_pointer(f"@{name}", element, lanes, *args)

    def call_pointer(self, callee: str, element: str, lanes: int, *args: Value) -> Value:
        arguments = ", ".join([f"{arg.type} {arg.text}" for arg in args])
        instruction = f"call {vector_type(element, lanes)} {callee}({arguments})"
        if element != "void":
            return self.emit(element, lanes, instruction)
        self.statement(instruction)
        return Value("void", 1, "")

    def intrinsic(self, name: str, first: Value, *others: Value | float) -> Value:
        """A target-independent intrinsic whose result has the type of its first argument."""
        args = [self.number(arg, first.element, first.lanes) for arg in others]
        return self.call(f"llvm.{name}.{first.suffix}", first.element, first.lanes, first, *args)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.text.startswith("%"):
            return Value(value.element, lanes, f"splat ({value})")
        type = vector_type(value.element, lanes)
        first = self.emit(value.element, lanes, f"insertelement {type} poison, {value}, i32 0")
        return self.emit(value.element, lanes, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

    def shuffle(self, a: Value, picks: Iterable[int], b: Value | None = None) -> Value:
        """The lanes `picks` of `a` followed by `b`. A negative pick is a lane that does not matter."""
        picks = tuple(picks)
        if picks == tuple(range(a.lanes)):
            return a
        if len(picks) == 1:
            return self.extract(a, picks[0])
        if a.lanes == 1:
            return self.splat(a, len(picks))
        return self.emit(a.element, len(picks), f"shufflevector {a}, {b or f'{a.type} poison'}, {_mask(picks)}")

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Equal vectors, a power of two of them, as one."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.concatenate(parts[: len(parts) // 2]), self.concatenate(parts[len(parts) // 2 :])
        whole = self.shuffle(low, range(2 * low.lanes), high)
        self._halves[whole] = low, high
        return whole

    def split(self, value: Value, lanes: int) -> list[Value]:
        if value in self._halves and lanes < value.lanes:
            return [part for half in self._halves[value] for part in self.split(half, lanes)]
        return [self.shuffle(value, range(start, start + lanes)) for start in range(0, value.lanes, lanes)]

    def extract(self, value: Value, lane: int) -> Value:
        return value if value.lanes == 1 else self.emit(value.element, 1, f"extractelement {value}, i32 {lane}")

    def gather_scalars(self, scalars: Sequence[Value], lanes: int) -> Value:
        """A vector that starts with `scalars` and goes on with zeros."""
        vector = constant(scalars[0].element, 0, lanes)
        for lane, scalar in enumerate(scalars):
            vector = self.emit(vector.element, lanes, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def advance(self, pointer: Value, count: Value | int, element: str = "i8") -> Value:
        if isinstance(count, Value):
            return self.emit("ptr", 1, f"getelementptr {element}, ptr {pointer.text}, {count.type} {count.text}")
        if is_symbolic(count):  # the constant part comes last, where an instruction can absorb it
            further = constant_term(count)
            return self.advance(self.advance(pointer, self.number(count - further), element), further, element)
        return (
            self.emit("ptr", 1, f"getelementptr {element}, ptr {pointer.text}, {INDEX} {count}") if count else pointer
        )

    def load(self, pointer: Value, element: str, lanes: int = 1, *, afresh: bool = False) -> Value:
        """`afresh` keeps LLVM from holding the value in a register for an equal load."""
        operands = f"{vector_type(element, lanes)}, ptr {pointer.text}, align {self.alignment(element)}"
        return self.emit(element, lanes, f"load volatile {operands}" if afresh else f"load {operands}")

    def store(self, pointer: Value, value: Value) -> None:
        self.statement(f"store {value}, {pointer}, align {self.alignment(value.element)}")

    def alignment(self, element: str) -> int:
        """Claiming none also stops LLVM from widening a short vector's load past the end of a buffer."""
        return 1

    def prefetch(self, pointer: Value, level: int) -> None:
        """Into the cache of that level."""
        self.call("llvm.prefetch.p0", "void", 1, pointer, *(constant("i32", option) for option in (0, 4 - level, 1)))

    def local(self, element: str, count: int = 1) -> Value:
        """Room on the stack."""
        return self.emit("ptr", 1, f"alloca {element}, i32 {count}", at_entry=True)

    def start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def jump(self, label: str) -> None:
        self.statement(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str) -> None:
        self.statement(f"br {condition}, label %{if_true}, label %{if_false}")

    def return_if(self, condition: Value, status: int) -> None:
        leave, stay = self.fresh_name(), self.fresh_name()
        self.branch(condition, leave, stay)
        self.start_block(leave)
        self.statement(f"ret i32 {status}")
        self.start_block(stay)

    def when(self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object] | None = None) -> None:
        first, second, end = self.fresh_name(), self.fresh_name(), self.fresh_name()
        self.branch(condition, first, second)
        for label, emit in ((first, then), (second, otherwise)):
            self.start_block(label)
            if emit:
                emit()
            self.jump(end)
        self.start_block(end)

    def choose(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """The values of the one that runs."""
        arms: list[tuple[Sequence[Value], str]] = []
        self.when(condition, *(lambda emit=emit: arms.append((emit(), self._block)) for emit in (then, otherwise)))
        (first, one), (second, other) = arms
        return [
            self.emit(a.element, a.lanes, f"phi {a.type} [{a.text}, %{one}], [{b.text}, %{other}]")
            for a, b in zip(first, second, strict=True)
        ]

    def repeat_while(self, test: Callable[[], Value], body: Callable[[], object]) -> None:
        def round_of(_: list[Value]) -> list[Value]:
            body()
            return []

        self.iterate(lambda _: test(), round_of, [])

    def iterate(
        self,
        test: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value]],
        carried: Sequence[Value],
    ) -> list[Value]:
        """carried = body(carried), for as long as test(carried) holds."""
        before, head, inside, end = self._block, self.fresh_name(), self.fresh_name(), self.fresh_name()
        self.jump(head)
        self.start_block(head)
        first_phi, current = len(self._lines), [self.emit(value.element, value.lanes, "phi") for value in carried]
        self.branch(test(current), inside, end)
        self.start_block(inside)
        for line, (start, result) in enumerate(zip(carried, body(current), strict=True), first_phi):
            self._lines[line] += f" {start.type} [{start.text}, %{before}], [{result.text}, %{self._block}]"
        self.jump(head)
        self.start_block(end)
        return current

    def loop(
        self,
        begin: Value | int,
        end: Value | int,
        body: Callable[[Value, list[Value]], Sequence[Value]],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        """carried = body(i, carried) for each i from `begin` up to `end`, which takes one or more whole steps."""
        if isinstance(begin, int) and isinstance(end, int) and end == begin + step:
            return list(body(index(begin, self.index_type), list(carried)))
        if is_symbolic(end):
            length: int = end - begin  # type: ignore[operator]
            if length <= 0 or length % step:
                raise AssertionError("a loop must take whole steps")
            end = self.number(end)
        before, head, after = self._block, self.fresh_name(), self.fresh_name()
        self.jump(head)
        self.start_block(head)
        first_phi, initial = len(self._lines), [index(begin, self.index_type), *carried]
        counter, *current = [self.emit(value.element, value.lanes, "phi") for value in initial]
        results = list(body(counter, current))
        following = self.binary("add nsw" if isinstance(begin, int) and begin < 0 else "add nuw nsw", counter, step)
        for line, (start, result) in enumerate(zip(initial, [following, *results], strict=True), first_phi):
            self._lines[line] += f" {start.type} [{start.text}, %{before}], [{result.text}, %{self._block}]"
        self.branch(self.compare("ne", following, index(end)), head, after)
        self.start_block(after)
        return results

    def count_down(
        self, count: int, body: Callable[[list[Value]], Sequence[Value]], carried: Sequence[Value]
    ) -> list[Value]:
        """carried = body(carried), at least once. A counter that ends at zero needs no comparison."""
        begin, end = (0, count) if is_symbolic(count) else (-count, 0)
        return self.loop(begin, end, lambda _, current: body(current), carried)

    def loop_if_any(
        self, count: Value, body: Callable[[Value, list[Value]], Sequence[Value]], carried: Sequence[Value]
    ) -> list[Value]:
        """A `loop` from zero, whose `count` may be zero."""
        return self.choose(self.compare("ne", count, 0), lambda: self.loop(0, count, body, carried), lambda: carried)

    def short_loop(
        self, count: Value, most: int, body: Callable[[Value, list[Value]], Sequence[Value]], carried: Sequence[Value]
    ) -> list[Value]:
        """A `loop_if_any` of at `most` so many rounds, in which nothing polls."""
        has_any = self.compare("ne", count, 0)
        return self.choose(has_any, lambda: Builder.loop(self, 0, count, body, carried), lambda: carried)

    def for_each(self, begin: Value | int, end: Value | int, body: Callable[[Value], object]) -> None:
        def iterate(counter: Value, _: list[Value]) -> list[Value]:
            body(counter)
            return []

        self.loop(begin, end, iterate)
