"""How far a kernel's output may lie over a buffer that the kernel reads for the last time.

It holds for back ends that keep this order. A Map writes its elements one by one in row-major order. A Filter writes
whole pixels in that order, or a few neighbouring ones together: once it has read all their windows, or else it says
how many it works on at once.
"""

import numpy as np

from nnkiln.compiler.ir import Buffer, Expr, Filter, Kernel, Map
from nnkiln.compiler.ir.expr import linear_sum
from nnkiln.compiler.ir.rewrite import loads
from nnkiln.graph import Array, memory
from nnkiln.graph.frozen import frozen


@frozen
class Overlap:
    output: Buffer
    source: Buffer
    lead_bytes: int | None  # the output starts at least this far below the source; if None, exactly where that does

    @staticmethod
    def anywhere(output: Buffer, source: Buffer) -> "Overlap":
        return Overlap(output, source, -source.nbytes)


def overlaps_of(kernel: Kernel, pixels_at_once: int = 1) -> list[Overlap]:
    if not isinstance(kernel, Map):
        return []
    output, found = kernel.output.buffer, []
    reads = loads(kernel.value)
    places = kernel.output.size // (kernel.output.shape[3] if isinstance(kernel, Filter) else 1)
    memory.require(places * 8 * (12 + 2 * len(reads)), "planning where a layer's output may lie over its input")
    for source in kernel.reads():
        if source is output or source.data is not None:
            continue
        offsets = [read.args[0] for read in reads if read.attr is source]
        if not isinstance(kernel, Filter):
            found.append(Overlap(output, source, _map_lead(kernel, source, offsets)))
        elif source is kernel.weights.buffer:
            continue
        elif source is not kernel.input.buffer:
            if offsets == [kernel.offset] and source.element_bytes == output.element_bytes:
                found.append(Overlap(output, source, None))
        elif not offsets and min(kernel.input.strides + kernel.output.strides) >= 0:
            found.append(Overlap(output, source, _filter_lead(kernel, pixels_at_once)))
    return found


def _map_lead(kernel: Map, source: Buffer, offsets: list[Expr]) -> int:
    """An element is written after its own reads, so only those of later elements count."""
    written = (_least_values(kernel.offset, kernel.indices) + 1) * kernel.output.buffer.element_bytes
    read = np.min([_least_values(offset, kernel.indices) for offset in offsets], axis=0)
    return _lead(written[:-1], read[1:] * source.element_bytes)


def _filter_lead(kernel: Filter, pixels_at_once: int) -> int:
    source, output, window = kernel.input, kernel.output, kernel.window
    pixel = np.indices(output.shape[:3]).reshape(3, -1)
    written = output.offset + np.array(output.strides[:3]) @ pixel + (output.shape[3] - 1) * output.strides[3] + 1
    written = written[np.minimum(np.arange(written.size) + pixels_at_once - 1, written.size - 1)]
    corner = np.maximum(pixel * np.array([[1, *window.stride]]).T - np.array([[0, *window.padding]]).T, 0)
    read = source.offset + np.array(source.strides[:3]) @ corner
    return _lead(written * output.buffer.element_bytes, read * source.buffer.element_bytes)


def _lead(write_ends: Array, read_starts: Array) -> int:
    """Each write must end below all that is read from then on."""
    still_needed = np.minimum.accumulate(np.maximum(read_starts, 0)[::-1])[::-1]
    return int((write_ends - still_needed).max(initial=0))


def _least_values(offset: Expr, indices: tuple[Expr, ...]) -> Array:
    """A lower bound of `offset` at each value of `indices`, in row-major order."""
    terms, constant = offset.linear()
    rest = linear_sum([(term, factor) for term, factor in terms.items() if term not in indices], constant, offset.type)
    values = np.array(rest.bounds[0], np.int64)
    for index in indices:
        values = values[..., None] + terms.get(index, 0) * np.arange(index.extent)
    return values.reshape(-1)
