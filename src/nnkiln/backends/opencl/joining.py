"""Fewer launches for a model with stored matrices, whose layers are a few products among dozens of small kernels.

Small kernels become the stages of one, in which each row has a work-group. Products of the same rows share a launch.
With a single row, the stages that only prepare it become that launch's prologue.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels.routine import independent_loops
from nnkiln.backends.opencl.kernels.stages import GROUP_ITEMS, REDUCTION_BYTES, Stage, write_stages
from nnkiln.backends.opencl.kernels.stored import are_siblings, generate_stored
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter, with_plain_rescales
from nnkiln.compiler.ir import (
    Buffer,
    Contraction,
    Expr,
    If,
    Kernel,
    Map,
    Op,
    Role,
    Routine,
    Step,
    Type,
    View,
    While,
    const,
    load,
    loop_index,
)
from nnkiln.compiler.ir.kernels import is_plain_map, kernels_in, origins_of
from nnkiln.compiler.ir.rewrite import loads, rewrite, stride_along, substitute, walk
from nnkiln.compiler.ir.statements import Write
from nnkiln.compiler.passes.usage import Usage
from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import exact_quotient, is_long, is_one, is_symbolic, same

_MOST_ELEMENTS = 16384  # of a stage or a reduction, in one work-group
_MOST_SERIAL_TERMS = 32
_MOST_BUFFERS, _MOST_PRODUCTS = 40, 4  # in a launch, whose arguments must fit in 1,024 bytes
_PADDING_BYTES = 32  # that aligning a local array may take
_FARTHEST = 64  # kernels that are looked through for one launch


@frozen(eq=False, kw_only=True)
class Joined(Routine):
    """Its body has the writes of the stages. With `products`, those are their prologue."""

    stages: tuple[Stage, ...]
    row: Expr  # the loop index for a work-group's number
    products: tuple[Contraction, ...] = ()

    @property
    def multiply_adds(self) -> int:
        return sum(product.multiply_adds for product in self.products)

    @property
    def work(self) -> int:
        return self.multiply_adds + self.row.extent * sum(_elements(stage.indices) for stage in self.stages)

    def reads(self) -> list[Buffer]:
        return _outside([*super().reads(), *(buffer for product in self.products for buffer in product.reads())])

    def writes(self) -> list[Buffer]:
        return _outside([*super().writes(), *(product.output.buffer for product in self.products)])


def generate_joined(kernel: Joined, writer: KernelWriter) -> KernelCode:
    if kernel.products:
        return generate_stored(kernel.products, kernel.stages, writer)
    groups, items = kernel.row.extent, min(GROUP_ITEMS if writer.device.is_gpu else 16, writer.device.group_items)
    writer.known[kernel.row] = writer.value(writer.group(groups, items))
    write_stages(kernel.stages, writer, writer.work_item("get_local_id", items), items)
    return writer.finish("stages", groups, items)


def joined(steps: Sequence[Step], usage: Usage, device: Device) -> list[Step]:
    """`steps` are a straight run of the program that `usage` is for."""
    product = next((k for kernels in usage.writers.values() for k in kernels if _is_product(k)), None)
    if not isinstance(product, Contraction):
        return list(steps)
    result: list[Step] = []
    for is_flow, run in groupby(steps, lambda step: isinstance(step, If | While)):
        own = list(run)
        result += own if is_flow else _Joiner(list(kernels_in(own)), usage, product.output.shape[2], device).joined()
    return result


class _Chain:
    """Kernels that can be the stages of one launch."""

    def __init__(self, usage: Usage, rows: int, local_bytes: int) -> None:
        self.usage, self.row, self._room = usage, loop_index(rows), local_bytes
        self.stages: dict[Kernel, Stage] = {}
        self._pitches: dict[Buffer, int] = {}  # from row to row, in each buffer that is handed on

    def add(self, kernel: Kernel) -> bool:
        written = {buffer for earlier in self.stages for buffer in earlier.writes()}
        taken = {buffer for earlier in (*self.stages, kernel) for buffer in earlier.reads()}
        is_clash = any(b in taken or (b in written and not self._is_filled_once(b)) for b in kernel.writes())
        if is_clash or len(written | taken) >= _MOST_BUFFERS:
            return False
        for stage in _as_stages(kernel, self.row):
            reads = [read for read in loads(stage.writes[0].offset, stage.writes[0].value) if read.attr in written]
            pitches = {read.attr: self._pitch(read) for read in reads}
            needed = sum(b.nbytes // self.row.extent + _PADDING_BYTES for b in pitches if b not in self._pitches)
            needed += REDUCTION_BYTES * len(stage.shared_reductions)
            if all(map(self._pitch, reads)) and needed <= self._room:
                self.stages[kernel], self._room = stage, self._room - needed
                self._pitches |= pitches
                return True
        return False

    def _is_filled_once(self, buffer: Buffer) -> bool:
        parts = [writer.output.size if is_plain_map(writer) else 0 for writer in self.usage.writers[buffer]]
        return not any(same(part, 0) for part in parts) and same(sum(parts), buffer.size)

    def _pitch(self, read: Expr) -> int:
        """Zero unless the group that reads an element has written it itself."""
        buffer, writers, rows = read.attr, self.usage.writers[read.attr], self.row.extent
        if buffer.dtype is DType.FLOAT16 or not self._is_filled_once(buffer) or not self.stages.keys() >= set(writers):
            return 0
        size = exact_quotient(buffer.size, rows)
        offsets = [*(self.stages[writer].writes[0].offset for writer in writers), read.args[0]]
        pitch = size if is_one(rows) else stride_along(offsets[0], self.row)
        if size is None or pitch is None or is_symbolic(size, pitch) or pitch <= 0 or size % pitch:
            return 0
        return pitch if is_one(rows) or all(offset // pitch % rows is self.row for offset in offsets) else 0

    def kernel(self, products: Sequence[Contraction] = ()) -> Joined:
        """The `products` take all that the stages leave, if there are any."""
        rows, members = self.row.extent, [*self.stages, *products]
        handed = {b: b.size for kernel in self.stages for b in kernel.writes()} if products else self._pitches
        copies = {b: Buffer(b.dtype, b.size // rows, Role.SCRATCH, promised_bounds=b.promised_bounds) for b in handed}

        def place(buffer: Buffer, offset: Expr) -> Expr:
            pitch = handed[buffer]
            return offset if is_one(rows) else offset // (pitch * rows) * pitch + offset % pitch

        def from_copy(node: Expr) -> Expr | None:
            is_handed = node.op is Op.LOAD and node.attr in copies
            return load(copies[node.attr], place(node.attr, node.args[0]), *node.args[1:]) if is_handed else None

        def moved(stage: Stage) -> Stage:
            (write,) = stage.writes
            buffer, offset, value = write.buffer, rewrite(write.offset, from_copy), rewrite(write.value, from_copy)
            writes = [Write(copies[buffer], place(buffer, offset), value)] if buffer in copies else []
            if buffer not in copies or not _is_only_for(buffer, members, self.usage):
                writes.append(Write(buffer, offset, value))
            return Stage(stage.indices, tuple(writes))

        def reading_copies(product: Contraction) -> Contraction:
            points = product.row_zero_points and product.row_zero_points.with_buffers(copies)
            return replace(product.with_buffers(copies), row_zero_points=points)

        stages = tuple(map(moved, self.stages.values()))
        return Joined(
            body=tuple(write for stage in stages for write in stage.writes),
            origins=origins_of(members),
            stages=stages,
            row=self.row,
            products=tuple(map(reading_copies, products)),
        )


class _Joiner:
    def __init__(self, kernels: Sequence[Kernel], usage: Usage, rows: int, device: Device) -> None:
        self._pending, self._usage, self._rows, self._device = list(kernels), usage, rows, device
        self._after = _predecessors(kernels)
        self._done: set[Kernel] = set()

    def joined(self) -> list[Kernel]:
        launches: list[Kernel | _Chain] = []
        while self._pending:
            first = self._pending[0]
            if isinstance(first, Contraction) and first.stored:
                products = self._products(first)
                prologue = self._chain_of([], 1)
                if launches and isinstance(before := launches[-1], _Chain) and is_one(first.output.shape[2]):
                    launches[-1], prologue = self._with_prologue(before, products)
                launches.append(prologue.kernel(products) if prologue.stages or len(products) > 1 else first)
            elif chain := self._chain_from(first):
                launches.append(chain)
            else:
                launches.append(self._take(first))
        kernels: list[Kernel] = []
        for each in launches:
            if isinstance(each, _Chain):
                kernels += [each.kernel()] if len(each.stages) > 1 else each.stages
            else:
                kernels.append(each)
        return kernels

    def _take(self, kernel: Kernel) -> Kernel:
        self._pending.remove(kernel)
        self._done.add(kernel)
        return kernel

    def _chain_of(self, kernels: Iterable[Kernel], rows: int) -> _Chain:
        """Of those before the first that cannot join."""
        chain = _Chain(self._usage, rows, self._device.local_room)
        all(map(chain.add, kernels))
        return chain

    def _chain_from(self, first: Kernel) -> _Chain | None:
        chain = next((c for rows in (self._rows, 1) if (c := self._chain_of([first], rows)).stages), None)
        for kernel in self._pending[:_FARTHEST] if chain else ():
            if kernel is first or (chain and self._after[kernel] <= self._done and chain.add(kernel)):
                self._take(kernel)
        return chain

    def _products(self, first: Contraction) -> list[Contraction]:
        """One whose epilogue reads another's output leaves that epilogue to a kernel of its own."""
        products: list[Contraction] = []
        for kernel in self._pending[:_FARTHEST]:
            if isinstance(kernel, Contraction) and are_siblings(first, kernel) and self._after[kernel] <= self._done:
                touched = {buffer for product in products for buffer in (*product.reads(), product.output.buffer)}
                outputs = {product.output.buffer for product in products}
                is_clash = kernel.output.buffer in touched or outputs.intersection(kernel.factors)
                if is_clash or len(products) == _MOST_PRODUCTS:
                    continue
                is_split = not outputs.isdisjoint(kernel.loaded)
                products.append(self._split(kernel, outputs) if is_split else kernel)
                self._take(products[-1])
        return products

    def _split(self, kernel: Contraction, unready: set[Buffer]) -> Contraction:
        """It keeps as much of its epilogue as it can without those buffers."""
        total, bound = kernel.accumulator, {kernel.accumulator, *kernel.indices}
        own = [node for node in walk(total, kernel.value) if total in node.variables and node.type is Type.F32]
        own = [n for n in own if n.variables <= bound and unready.isdisjoint(read.attr for read in loads(n))]
        *_, kept = (n for n in own if total not in substitute(kernel.value, {n: const(0.0)}).variables)
        sums = View.dense(Buffer(DType.FLOAT32, kernel.output.size), kernel.output.shape)
        product = replace(kernel, output=sums, value=kept)
        value = substitute(kernel.value, {kept: sums[kernel.indices]})
        epilogue = Map(output=kernel.output, indices=kernel.indices, value=value, origins=kernel.origins)
        self._usage.merge([kernel], product)
        self._usage.merge([], epilogue)
        at = self._pending.index(kernel)
        self._pending[at : at + 1] = product, epilogue
        self._after = {k: {epilogue if each is kernel else each for each in own} for k, own in self._after.items()}
        self._after[epilogue] = {product}
        return product

    def _with_prologue(self, chain: _Chain, products: Sequence[Contraction]) -> tuple[_Chain, _Chain]:
        """What is left of `chain`, and the prologue."""
        members: list[Kernel] = list(products)
        outputs = {product.output.buffer for product in products}
        for kernel in reversed(chain.stages):
            (buffer,), is_whole = kernel.writes(), is_plain_map(kernel) and kernel.output.is_whole
            is_own = self._usage.writers[buffer] == [kernel] and _is_only_for(buffer, members, self._usage)
            if is_whole and is_own and buffer.dtype is not DType.FLOAT16 and outputs.isdisjoint(kernel.reads()):
                members.append(kernel)
        moved = members[len(products) :][::-1]
        prologue = self._chain_of(moved, 1)
        kept = self._chain_of([kernel for kernel in chain.stages if kernel not in moved], chain.row.extent)
        nbytes = sum(buffer.nbytes + _PADDING_BYTES for kernel in prologue.stages for buffer in kernel.writes())
        nbytes += REDUCTION_BYTES * sum(len(stage.shared_reductions) for stage in prologue.stages.values())
        is_complete = len(prologue.stages) + len(kept.stages) == len(chain.stages)
        fits = is_complete and nbytes <= self._device.local_bytes // 3
        return (kept, prologue) if fits else (chain, self._chain_of([], 1))


def _as_stages(kernel: Kernel, row: Expr) -> Iterable[Stage]:
    """One for each of its indices that may be the `row`."""
    if is_plain_map(kernel):
        indices: Sequence[Expr] = kernel.indices
        write = Write(kernel.output.buffer, kernel.offset, with_plain_rescales(kernel.value))
    elif type(kernel) is Routine and (found := independent_loops(kernel))[0] and isinstance(found[1][0], Write):
        indices, write = found[0], found[1][0]
    else:
        return
    long = [index for index in indices if is_long(index.extent)]
    for own in [None] if is_one(row.extent) else [index for index in long if same(index.extent, row.extent)]:
        values = {index: row if index is own else const(0) for index in indices if index is own or index not in long}
        moved = Write(write.buffer, substitute(write.offset, values), substitute(write.value, values))
        stage = Stage(tuple(index for index in long if index is not own), (moved,))
        if _is_small(stage):
            yield stage


def _is_small(stage: Stage) -> bool:
    shared, elements = stage.shared_reductions, _elements(stage.indices)
    terms = {node: _elements(node.attr[1]) for node in walk(stage.writes[0].value) if node.op is Op.REDUCE}
    if is_symbolic(elements, *terms.values()) or any(node.type.bits != 32 for node in shared):
        return False
    serial = max((count for node, count in terms.items() if node not in shared), default=1)
    return serial <= _MOST_SERIAL_TERMS and max([elements * serial, *terms.values()]) <= _MOST_ELEMENTS


def _predecessors(kernels: Sequence[Kernel]) -> dict[Kernel, set[Kernel]]:
    """For each, those that must run before it."""
    writers: dict[Buffer, Kernel] = {}
    readers: defaultdict[Buffer, list[Kernel]] = defaultdict(list)
    after = {}
    for kernel in kernels:
        reads, writes = kernel.reads(), kernel.writes()
        after[kernel] = {writers[buffer] for buffer in (*reads, *writes) if buffer in writers}
        after[kernel].update(reader for buffer in writes for reader in readers.pop(buffer, ()))
        writers |= dict.fromkeys(writes, kernel)
        for buffer in reads:
            readers[buffer].append(kernel)
    return after


def _is_product(kernel: Kernel) -> bool:
    return isinstance(kernel, Contraction) and bool(kernel.stored)


def _is_only_for(buffer: Buffer, kernels: Sequence[Kernel], usage: Usage) -> bool:
    return usage.is_private(buffer) and all(reader in kernels for reader in usage.readers[buffer])


def _elements(indices: Iterable[Expr]) -> int:
    return math.prod(index.extent for index in indices)


def _outside(buffers: Iterable[Buffer]) -> list[Buffer]:
    return [buffer for buffer in dict.fromkeys(buffers) if buffer.role is not Role.SCRATCH]
