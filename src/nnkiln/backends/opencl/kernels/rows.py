"""A Map with long reductions: softmax, norms, means. A team of work-items shares each row's reductions.

A row is one value of the indices that the reductions depend on. After the reductions, the team shares its elements.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Expr, Map, Op, Type, View, identity_of, loop_index, minimum, select, unravel
from nnkiln.compiler.ir.rewrite import loads, steps_by_one, substitute, walk
from nnkiln.compiler.ir.sums import in_blocks, is_long_sum
from nnkiln.compiler.passes.loops import merge_indices
from nnkiln.graph.sizes import interval, is_symbolic, typical

_GROUP_ITEMS = 256
_TERMS_EACH = 4  # the fewest that are worth a work-item
_WARP = 32
_GROWTH = 16  # a general program is laid out for this many times its typical rows, as at a batch of 32


def _extent(indices: Sequence[Expr]) -> int:
    return math.prod(index.extent for index in indices)


class Rows:
    def __init__(self, kernel: Map, device: Device) -> None:
        self.kernel = kernel
        free = frozenset(kernel.indices)
        self.reductions = [node for node in walk(kernel.value) if node.op is Op.REDUCE and node.variables <= free]
        self.outer = [i for i in kernel.indices if any(i in node.variables for node in self.reductions)]
        self.inner = [index for index in kernel.indices if index not in self.outer]
        self.count = _extent(self.outer)
        local_bytes_each = sum(2 * max(node.type.bits // 8, 4) for node in self.reductions)  # for two rounds
        most = max(min(_GROUP_ITEMS, device.group_items, device.local_room // max(local_bytes_each, 1)), 1)
        lengths = [_extent(node.attr[1]) for node in self.reductions] + [_extent(self.inner)]
        work, most_rows = max(interval(length)[1] for length in lengths), interval(self.count)[1]
        rows = min(typical(self.count) * (_GROWTH if device.is_gpu else 1), most_rows)
        # Neighbouring work-items should read neighbouring elements: those of one row, or the same one of several.
        self.team_is_adjacent = not self.outer or any(map(_reads_along_row, self.reductions))
        wanted = max(8 * device.busy_items // rows, _WARP if self.team_is_adjacent and device.is_gpu else 1)
        room = most if self.team_is_adjacent else most // min(most_rows, 8)
        self.team = 1 << max(min(wanted, work // _TERMS_EACH, room), 1).bit_length() - 1
        self.per_group = min(most // self.team, most_rows)

    @property
    def is_worthwhile(self) -> bool:
        return bool(self.reductions) and (self.team > 1 or bool(self.inner))

    def generate(self, writer: KernelWriter) -> KernelCode:
        kernel, groups, items = (
            self.kernel,
            (self.count + self.per_group - 1) // self.per_group,
            self.per_group * self.team,
        )
        item = writer.work_item("get_local_id", items)
        if self.team_is_adjacent:
            slot, member = unravel(item, (self.per_group, self.team))
        else:
            member, slot = unravel(item, (self.team, self.per_group))
        row = writer.group(groups, items) * self.per_group + slot
        _bind(writer, self.outer, minimum(row, self.count - 1))
        for node in self.reductions:
            total = writer.variable(node.type, writer.value(identity_of(node.attr[0], node.type)))
            with writer.when(row < self.count):  # spare rows only meet the barriers
                self._add_own_share(writer, writer.value(total), node, member)
            writer.known[node] = writer.value(self._combined(writer, node.attr[0], total, item, member))
        with writer.when(row < self.count), self._shared(writer, self.inner, member):
            writer.store(kernel.output.buffer, kernel.offset, kernel.value)
        return writer.finish("rows", groups, items)

    def _add_own_share(self, writer: KernelWriter, total: str, node: Expr, member: Expr) -> None:
        # A picture's rows and columns as one index spare each term a division.
        combine, (indices, body, _) = node.attr[0], merge_indices(node.attr[1], node.args[0])
        step = loop_index(self._rounds(indices))
        is_long = is_long_sum(combine, [step], body)
        if is_long and not is_symbolic(step.extent):
            flat = step * self.team + member
            at = unravel(minimum(flat, _extent(indices) - 1), [index.extent for index in indices])
            term = select(flat < _extent(indices), substitute(body, dict(zip(indices, at, strict=True))), 0)
            writer.accumulate(total, combine, in_blocks([step], term))
            return
        with writer.summing(total, combine, is_long) as add, self._shared(writer, indices, member):
            add(body)

    def _rounds(self, indices: Sequence[Expr]) -> int:
        return (_extent(indices) + self.team - 1) // self.team

    @contextmanager
    def _shared(self, writer: KernelWriter, indices: Sequence[Expr], member: Expr) -> Iterator[None]:
        """A loop over this member's share of the values of `indices`."""
        with writer.loop(self._rounds(indices)) as step:
            flat = step * self.team + member
            with writer.when(flat < _extent(indices)):
                _bind(writer, indices, minimum(flat, _extent(indices) - 1))
                yield

    def _combined(self, writer: KernelWriter, combine: Op, total: Expr, item: Expr, member: Expr) -> Expr:
        """The whole team's result, in each member. Each round combines up to 16 partial results."""
        pitch, size = 1 if self.team_is_adjacent else self.per_group, self.team
        type = Type.I32 if total.type is Type.BOOL else total.type
        while size > 1:
            shared = writer.local_array(type, (self.per_group * self.team,))
            writer.store(shared.buffer, item, total.cast(type))
            writer.barrier()
            size, parts = (size // 16, 16) if size > 16 else (1, size)
            totals = View(shared.buffer, (shared.size, parts), (1, size * pitch))
            first = writer.variable(
                Type.I32, writer.value(item - (member - member % size) * pitch), (0, shared.size - 1)
            )
            total = writer.variable(total.type, writer.value(identity_of(combine, total.type)))
            with writer.loop(parts) as part:
                writer.accumulate(writer.value(total), combine, totals[first, part].cast(total.type))
        return total


def _bind(writer: KernelWriter, indices: Sequence[Expr], flat: Expr) -> None:
    for index, value in zip(indices, unravel(flat, [index.extent for index in indices]), strict=True):
        writer.known[index] = writer.value(value)


def _reads_along_row(node: Expr) -> bool:
    return any(steps_by_one(read.args[0], node.attr[1][-1]) for read in loads(node))
