"""Where a program's constants lie on the device: each large one in a buffer of its own, and the others together."""

from collections.abc import Sequence

import numpy as np

from nnkiln.backends.opencl.image import ALIGNMENT, WEIGHTS_ARGUMENT
from nnkiln.backends.opencl.writer import KernelCode
from nnkiln.cache.weights import name_of
from nnkiln.compiler.ir import Buffer, Role
from nnkiln.graph import Array


def place_weights(codes: Sequence[KernelCode]) -> tuple[dict[str, Array], dict[Buffer, int], dict[Buffer, int]]:
    """An image's weights, the offset of each small constant in the first, and the position of each large one."""
    offsets, end = {}, 0
    for buffer in dict.fromkeys(b for code in codes for b in code.buffers if b.role is Role.CONSTANT):
        offsets[buffer] = end
        end += buffer.nbytes + -buffer.nbytes % ALIGNMENT
    small = np.zeros(end, np.uint8)
    for buffer, offset in offsets.items():
        small[offset : offset + buffer.nbytes] = _bytes_of(buffer)

    weights, positions = {name_of(small): small}, {}
    for buffer in dict.fromkeys(b for code in codes for b in code.arguments if b.role is Role.CONSTANT):
        weights.setdefault(name := name_of(data := _bytes_of(buffer)), data)
        positions[buffer] = WEIGHTS_ARGUMENT - list(weights).index(name)
    return weights, offsets, positions


def _bytes_of(buffer: Buffer) -> Array:
    assert buffer.data is not None
    return buffer.data.view(np.uint8)
