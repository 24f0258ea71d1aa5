"""Writes one OpenCL kernel. Generators work on scalars; neighbouring loads and stores become vectors here."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from nnkiln.backends.opencl import soft_doubles
from nnkiln.backends.opencl.dialect import OpenClC
from nnkiln.backends.opencl.general import GeneralPrinter
from nnkiln.backends.opencl.image import ALIGNMENT
from nnkiln.compiler.ir import Buffer, Expr, Op, Role, Type, View, const, variable
from nnkiln.compiler.ir.expr import Bounds
from nnkiln.compiler.ir.rescaling import expand_rescale
from nnkiln.compiler.ir.rewrite import loads, rewrite
from nnkiln.graph import DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import common_factor, constant_term, is_long, is_one

STATUS = Buffer(DType.INT32, 1, Role.OUTPUT, "status")  # one more than the number of the first kernel that failed
_LARGE_BYTES = 128 << 10  # of a constant; biases and depthwise filters stay below it


@frozen
class KernelCode:
    """It takes the weights, the arena to read, the arena to write, its number, offsets, numbers and arguments."""

    name: str
    definition: str  # from the parameters on
    buffers: tuple[Buffer, ...]
    numbers: tuple[int, ...]
    arguments: tuple[Buffer, ...]  # the program's: a buffer for each, then an offset for each
    groups: int
    items: int  # in each group
    problems: tuple[str, ...]
    loop_rounds: int  # of all the counted loops of one work-item


class KernelWriter(GeneralPrinter):
    dialect: OpenClC

    def __init__(self, dialect: OpenClC, may_be_sliced: bool = False) -> None:
        """A kernel that `may_be_sliced` is launched a few of its groups at a time."""
        super().__init__(dialect)
        self._may_be_sliced = may_be_sliced
        self.device = dialect.device
        self._pointers: dict[Buffer, str] = {}
        self._aliases: dict[Buffer, Buffer] = {}
        self._locals: set[Buffer] = set()
        self._privates: set[Buffer] = set()
        self._written: set[Buffer] = set()
        self.weights: set[Buffer] = set()  # that all programs share, however small
        self._problems: dict[str, None] = {}
        self._vectors: dict[Expr, Sequence[Expr]] = {}
        self._loop_rounds, self._repeats = 0, 1

    def pointer(self, buffer: Buffer, *, writes: bool = False) -> str:
        if writes:
            self._written.add(buffer)
        if buffer.role is Role.SCRATCH:
            self._locals.add(buffer)
        return self._pointers.setdefault(buffer, f"b{len(self._pointers)}")

    def failure(self, problem: str) -> str:
        self._problems[problem] = None
        return f"atomic_cmpxchg({self.pointer(STATUS, writes=True)}, 0, number + 1);"

    @contextmanager
    def loop(self, index: Expr | int) -> Iterator[Expr]:
        with super().loop(index) as counter, self.repeated(counter.extent):
            yield counter

    @contextmanager
    def unrolled(self, extent: int, most: int | None = None) -> Iterator[Expr]:
        """A loop that the driver unrolls: wholly, so that arrays stay in registers, or in part, so loads overlap."""
        if extent > 1 and (most is None or (most > 1 and self.device.is_gpu)):
            self.line("#pragma unroll" if most is None or extent <= most else f"#pragma unroll {most}")
        with self.loop(extent) as index:
            yield index

    @contextmanager
    def repeated(self, count: int) -> Iterator[None]:
        """Around a loop's body, to count its rounds."""
        outer, self._repeats = self._repeats, self._repeats * count
        self._loop_rounds += self._repeats if is_long(count) else 0
        yield
        self._repeats = outer

    def private_array(self, type: Type, shape: Shape) -> View:
        """It stays in registers as long as only unrolled loops index it."""
        view = View.dense(Buffer(DType.of(type.numpy), math.prod(shape)), shape)
        self._privates.add(view.buffer)
        return view

    def zeroed_floats(self, *shape: int) -> Callable[..., str]:
        """Private ones, which are zero again wherever this line runs. Gives the C for one, to read or to assign."""
        name = self.fresh_name()
        self.line(f"float {name}{''.join(f'[{size}]' for size in shape)} = {'{' * len(shape)}0{'}' * len(shape)};")
        return lambda *at: name + "".join(f"[{self.value(index)}]" for index in at)

    def local_array(self, type: Type, shape: Shape) -> View:
        """Memory that the work-group shares."""
        size = math.prod(shape)
        view = View.dense(Buffer(DType.of(type.numpy), size), shape)
        self._locals.add(view.buffer)
        return view

    def in_place(self, array: View, indices: Sequence[Expr]) -> str:
        """An element of a private array, to read or to assign."""
        return f"{self.pointer(array.buffer)}[{self.offset(array.offset_of(indices))}]"

    def named(self, type: Type, name: str, bounds: Bounds | None = None) -> Expr:
        """What is known by that name, with other bounds. It must not be assigned again."""
        result = variable(type, bounds)
        self.known[result] = name
        return result

    def as_words(self, buffer: Buffer) -> Buffer:
        """The bytes of a buffer that this kernel only reads, four at a time."""
        words = Buffer(DType.INT32, buffer.nbytes // 4)
        self._aliases[words] = buffer
        return words

    def work_item(self, function: str, extent: int) -> Expr:
        """The value of `get_local_id` or its like, which is below `extent`."""
        return self.variable(Type.I32, f"{function}(0)", (0, extent - 1)) if is_long(extent) else const(0)

    def group(self, groups: int, items: int) -> Expr:
        """The work-group's number. A slice's offset moves only the global ids."""
        if not self._may_be_sliced or is_one(groups):
            return self.work_item("get_group_id", groups)
        return self.variable(Type.I32, f"(get_group_id(0) + get_global_offset(0) / {items})", (0, groups - 1))

    def barrier(self) -> None:
        self.line("barrier(CLK_LOCAL_MEM_FENCE);")

    def values(self, nodes: Iterable[Expr]) -> list[str]:
        """Compute several nodes, with vector loads where they read aligned runs of elements."""
        roots = list(nodes)
        reads = [read for read in loads(*roots) if read not in self.known and read.attr not in self._privates]
        reads = list(filter(self.can_compute, reads))
        runs = _runs((read.attr, read.args[1:], read.args[0]) for read in reads)
        self._vectors = {reads[at]: [reads[other] for other in run] for run in runs if len(run) > 1 for at in run}
        names = [self.value(root) for root in roots]
        self._vectors = {}
        return names

    def load(self, node: Expr) -> str:
        run = self._vectors.get(node)
        if run is None:
            return super().load(node)
        buffer: Buffer = node.attr
        address, width, name = f"{self.pointer(buffer)} + ({self.offset(run[0].args[0])})", len(run), self.fresh_name()
        if buffer.dtype is DType.FLOAT16:
            kind, text = f"float{width}", f"vloada_half{width}(0, {address})"
        else:  # vloadn promises no alignment, so some compilers split it
            kind = f"{self.dialect.element_name(buffer.dtype)}{width}"
            text = f"*(const {self._space(buffer)} {kind} *)({address})"
        guarded = f"{self.value(node.args[1])} ? {text} : ({kind})0" if len(node.args) > 1 else text
        self.line(f"{kind} {name} = {guarded};")
        for lane, read in enumerate(run):
            text = f"{name}.s{lane}"
            self.known[read] = text if kind[:-1] == self.dialect.type_name(read.type) else self.declare(read.type, text)
        return self.known[node]

    def store_all(self, buffer: Buffer, elements: Sequence[tuple[Expr, Expr]]) -> None:
        """Write each (offset, value), with vector stores where they fit. Every load comes before the first store."""
        names = self.values(value for _, value in elements)
        is_private = buffer in self._privates
        for run in _runs((buffer, at * is_private, offset) for at, (offset, _) in enumerate(elements)):
            if len(run) == 1:
                self.store(buffer, *elements[run[0]])
                continue
            address, width = f"{self.pointer(buffer, writes=True)} + ({self.offset(elements[run[0]][0])})", len(run)
            kind = "float" if buffer.dtype is DType.FLOAT16 else self.dialect.element_name(buffer.dtype)
            cast = "" if kind == self.dialect.type_name(elements[0][1].type) else f"({kind})"
            vector = f"({kind}{width})({', '.join(cast + names[at] for at in run)})"
            if buffer.dtype is DType.FLOAT16:
                self.line(f"vstorea_half{width}_rte({vector}, 0, {address});")
            else:
                self.line(f"*({self._space(buffer)} {kind}{width} *)({address}) = {vector};")

    def finish(self, name: str, groups: int, items: int, renamed: Mapping[Buffer, Buffer] | None = None) -> KernelCode:
        """It can be called again, for the same code on other buffers."""
        declarations = []
        buffers: list[Buffer] = []
        outer: dict[Buffer, int] = {}
        renamed = renamed or {}
        own = {pointed: self._aliases.get(pointed, pointed) for pointed in self._pointers}
        own = {pointed: renamed.get(buffer, buffer) for pointed, buffer in own.items()}
        large = {*_large_constants(own.values()), *(own[buffer] for buffer in self.weights)}
        written = {own[buffer] for buffer in self._written}
        for buffer, pointer in self._pointers.items():
            kind, stored = self.dialect.element_name(buffer.dtype), own[buffer]
            if buffer in self._privates:
                declarations.append(f"  {kind} {pointer}[{buffer.size}];")
                continue
            if buffer in self._locals:
                declarations.append(f"  __local {kind} {pointer}[{buffer.size}] __attribute__((aligned(32)));")
                continue
            base = "weights" if stored.role is Role.CONSTANT else "target" if stored in written else "source"
            kind = f"{'' if base == 'target' else 'const '}__global {kind} *"
            if stored.role in (Role.INPUT, Role.OUTPUT, Role.STATE) or stored in large:
                slot = outer.setdefault(stored, len(outer))
                address = f"(own{slot} + (size_t)from{slot} * {ALIGNMENT})"
            else:
                address = f"({base} + (size_t)at{len(buffers)} * {ALIGNMENT})"
                buffers.append(stored)
            declarations.append(f"  {kind}{pointer} = ({kind}){address};")
        # `source` and `target` are the same memory, but no byte is reached through both.
        parameters = "const __global uchar *restrict weights, const __global uchar *restrict source, "
        parameters += "__global uchar *restrict target, int number"
        parameters += "".join(f", uint at{n}" for n in range(len(buffers)))
        parameters += "".join(f", int {size}" for size in self.numbers.values())
        for buffer, slot in outer.items():
            parameters += f", {'const ' * (buffer not in written)}__global uchar *restrict own{slot}"
        parameters += "".join(f", uint from{slot}" for slot in outer.values())
        definition = "\n".join([f"({parameters}) {{", *declarations, *self.lines, "}"])
        arguments = tuple(buffers), tuple(self.numbers), tuple(outer)
        return KernelCode(name, definition, *arguments, groups, items, tuple(self._problems), self._loop_rounds)

    def _compute(self, node: Expr) -> str:
        if self.device.has_double or not soft_doubles.has_doubles(node):
            return super()._compute(node)
        return self.declare(node.type, soft_doubles.emulated(self.dialect, node, list(map(self.value, node.args))))

    def _space(self, buffer: Buffer) -> str:
        return "__local" if buffer in self._locals else "__global"


def with_plain_rescales(value: Expr) -> Expr:
    """Spelled out before a kernel is unrolled, so that its copies share the tables, and load them as vectors."""
    return rewrite(value, lambda node: expand_rescale(node) if node.op is Op.RESCALE else None)


def _large_constants(buffers: Iterable[Buffer]) -> list[Buffer]:
    """The largest always counts, so that small layers and large ones have the same source."""
    constants = sorted((b for b in buffers if b.role is Role.CONSTANT), key=lambda buffer: -buffer.nbytes)
    return [buffer for at, buffer in enumerate(constants) if not at or buffer.nbytes > _LARGE_BYTES]


def _runs(accesses: Iterable[tuple[Buffer, Hashable, Expr]]) -> Iterator[list[int]]:
    """The positions of the (buffer, guard, offset) in aligned runs of four, two or one."""
    families: defaultdict[tuple[Hashable, int], dict[int, int]] = defaultdict(dict)
    for position, (buffer, guard, offset) in enumerate(accesses):
        terms, start = offset.linear()
        base = start - constant_term(start)
        widest = math.gcd(*(common_factor(4, factor) for factor in (base, *terms.values())))
        families[(buffer, guard, base, *terms.items()), widest][constant_term(start)] = position
    for (_, widest), members in families.items():
        for start in sorted(members):
            for width in (4, 2, 1):
                places = range(start, start + width)
                if width <= widest and start % width == 0 and all(place in members for place in places):
                    yield [members.pop(place) for place in places]
