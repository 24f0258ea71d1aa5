"""Small kernels that one work-group runs in turn. What one hands to the next lies in local memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from nnkiln.backends.opencl.writer import KernelWriter
from nnkiln.compiler.ir import Buffer, Expr, Op, Role, View, const, identity_of, minimum, unravel
from nnkiln.compiler.ir.rewrite import loads, walk
from nnkiln.compiler.ir.statements import Write
from nnkiln.graph.frozen import frozen

GROUP_ITEMS = 256
_GATHERERS = 16  # that combine the other work-items' shares of a reduction
REDUCTION_BYTES = 4 * (GROUP_ITEMS + _GATHERERS) + 32


@frozen(eq=False)
class Stage:
    """The group's work-items share the values of `indices`. All the writes store the same value."""

    indices: tuple[Expr, ...]
    writes: tuple[Write, ...]

    @property
    def reads(self) -> list[Buffer]:
        return [read.attr for read in loads(self.writes[0].offset, self.writes[0].value)]

    @property
    def shared_reductions(self) -> list[Expr]:
        """Those that are the same for all its elements."""
        nodes = [node for node in walk(self.writes[0].value) if node.op is Op.REDUCE]
        bound = {*self.indices, *(index for node in nodes for index in node.attr[1])}
        return [node for node in nodes if bound.isdisjoint(node.variables)]


def write_stages(stages: Sequence[Stage], writer: KernelWriter, item: Expr, items: int) -> None:
    """The last stage's results need a barrier yet."""
    unseen: set[Buffer] = set()  # written since the last barrier
    for position, stage in enumerate(stages):
        if unseen.intersection(stage.reads):
            writer.barrier()
            unseen.clear()
        while due := [node for node in stage.shared_reductions if node not in writer.known]:
            unready = unseen.union(write.buffer for later in stages[position:] for write in later.writes)
            later = [node for each in stages[position + 1 :] for node in each.shared_reductions]
            early = [node for node in later if unready.isdisjoint(read.attr for read in loads(node))]
            _reduce([node for node in dict.fromkeys(due + early) if _is_next(node, writer)], writer, item, items)
        with sharing([index.extent for index in stage.indices], writer, item, items) as at:
            writer.known.update(zip(stage.indices, writer.values(at), strict=True))
            for write in stage.writes:
                writer.store(write.buffer, write.offset, write.value)
        unseen.update(write.buffer for write in stage.writes if write.buffer.role is Role.SCRATCH)


def _is_next(reduction: Expr, writer: KernelWriter) -> bool:
    """It is unknown yet, and the shared ones within it are known."""
    inner = (node for node in walk(reduction.args[0]) if node.op is Op.REDUCE and writer.can_compute(node))
    return reduction not in writer.known and all(node in writer.known for node in inner)


@contextmanager
def sharing(
    shape: Sequence[int], writer: KernelWriter, item: Expr, items: int, most: int = 4
) -> Iterator[tuple[Expr, ...]]:
    """A loop over this work-item's share of the points of a grid."""
    count = math.prod(shape)
    with writer.unrolled(-(-count // items), most) as step, writer.when(step * items + item < count):
        yield unravel(minimum(step * items + item, count - 1), shape)


def _reduce(nodes: Sequence[Expr], writer: KernelWriter, item: Expr, items: int) -> None:
    """They share their barriers. Afterwards every work-item knows them."""

    def total_of(node: Expr, loop: AbstractContextManager[Sequence[Expr]], terms: View | None = None) -> Expr:
        total = writer.variable(node.type, writer.value(identity_of(node.attr[0], node.type)))
        with loop as at:
            if terms is None:
                writer.known.update(zip(node.attr[1], writer.values(at), strict=True))
            writer.accumulate(writer.value(total), node.attr[0], node.args[0] if terms is None else terms[at])
        return total

    shares = {node: writer.local_array(node.type, (items,)) for node in nodes}
    for node, own in shares.items():
        writer.store(own.buffer, item, total_of(node, sharing([i.extent for i in node.attr[1]], writer, item, items)))
    writer.barrier()
    if items > 2 * _GATHERERS:
        with writer.when(item < _GATHERERS):
            for node, own in shares.items():
                shares[node] = writer.local_array(node.type, (_GATHERERS,))
                loop = sharing([items], writer, minimum(item, _GATHERERS - 1), _GATHERERS, most=16)
                writer.store(shares[node].buffer, item, total_of(node, loop, own))
        writer.barrier()
    for node, own in shares.items():
        writer.known[node] = writer.value(total_of(node, sharing(own.shape, writer, const(0), 1, most=16), own))
