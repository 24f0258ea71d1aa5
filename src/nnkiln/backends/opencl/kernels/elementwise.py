"""A Map whose elements are independent: each work-item computes a small block of them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Expr, Map, Op, const, identity_of, unravel
from nnkiln.compiler.ir.functions import extremum
from nnkiln.compiler.ir.rewrite import rewrite, substitute, walk
from nnkiln.graph.sizes import common_factor, exact_quotient, interval, is_symbolic

_GROUP_ITEMS = 128
_UNROLLED_TERMS = 9  # up to a 3 × 3 window
_MOST_NODES = 400  # in all the copies of an expression


def generate_map(kernel: Map, writer: KernelWriter) -> KernelCode:
    shape, nodes = kernel.output.shape, list(walk(kernel.value))
    if not shape or any(node.op is Op.REDUCE for node in nodes):
        return generate_blocks("map", kernel, [1] * len(shape), writer)
    width, most = common_factor(4, shape[-1]), interval(kernel.output.size)[1]
    while width > 1 and (width * len(nodes) > _MOST_NODES or most < width * writer.device.busy_items):
        width //= 2
    return generate_blocks("map", kernel, [*[1] * (len(shape) - 1), width], writer)


def generate_blocks(name: str, kernel: Map, block: Sequence[int], writer: KernelWriter) -> KernelCode:
    """The sizes of `block` divide those of the output."""
    counts = [size // step for size, step in zip(kernel.output.shape, block, strict=True)]
    starts, groups, items = spread(counts, writer)
    elements = []
    for within in itertools.product(*map(range, block)):
        at = [start * step + shift for start, step, shift in zip(starts, block, within, strict=True)]
        value = substitute(kernel.value, dict(zip(kernel.indices, at, strict=True)))
        elements.append((kernel.output.offset_of(at), value))
    writer.store_all(kernel.output.buffer, elements)
    return writer.finish(name, groups, items)


def spread(counts: Sequence[int], writer: KernelWriter) -> tuple[tuple[Expr, ...], int, int]:
    """One work-item for each point of a grid. Returns its indices, the number of groups, and the items in each."""
    total = math.prod(counts)
    items = min(_GROUP_ITEMS, writer.device.group_items, interval(total)[1])
    if exact_quotient(total, items) is None:
        writer.line(f"if (get_global_id(0) >= {writer.value(const(total))}) return;")
    return unravel(writer.work_item("get_global_id", total), counts), (total + items - 1) // items, items


def with_short_reductions_unrolled(kernel: Map) -> Map:
    def unrolled(node: Expr) -> Expr | None:
        if node.op is not Op.REDUCE:
            return None
        (combine, indices), body = node.attr, list(walk(node.args[0]))
        terms = math.prod(index.extent for index in indices)
        most = min(_UNROLLED_TERMS, _MOST_NODES // len(body))
        if is_symbolic(terms) or terms > most or any(part.op is Op.REDUCE for part in body):
            return None
        total = identity_of(combine, node.type)
        for term in terms_of(node):
            if combine in (Op.MIN, Op.MAX):
                total = extremum(combine, total, term)
            else:
                total = total + term if combine is Op.ADD else total * term
        return total

    return replace(kernel, value=rewrite(kernel.value, unrolled))


def terms_of(reduction: Expr) -> Iterator[Expr]:
    indices = reduction.attr[1]
    for at in itertools.product(*(range(index.extent) for index in indices)):
        yield substitute(reduction.args[0], dict(zip(indices, map(const, at), strict=True)))
