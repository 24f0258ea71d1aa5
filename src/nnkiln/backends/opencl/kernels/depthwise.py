"""Depthwise filters: a work-item takes a few channels of a few pixels, whose windows share their loads."""

import math
from dataclasses import replace

from nnkiln.backends.opencl.kernels.elementwise import generate_blocks, terms_of
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Depthwise, Expr, Op, const, mul_add
from nnkiln.compiler.ir.rewrite import rewrite, substitute
from nnkiln.graph.sizes import common_factor, interval

MOST_TAPS = 49  # that are unrolled
_MOST_PRODUCTS = 300  # in one work-item


def generate_depthwise(kernel: Depthwise, writer: KernelWriter) -> KernelCode:
    total = replace(kernel, value=kernel.accumulator).as_map().value
    value = substitute(kernel.value, {kernel.accumulator: rewrite(total, _unrolled)})
    return generate_blocks("depthwise", replace(kernel, value=value), _block(kernel, writer), writer)


def _unrolled(node: Expr) -> Expr | None:
    if node.op is not Op.REDUCE:
        return None
    total = const(0, node.type)
    for product in terms_of(node):
        is_fusable = product.type.is_float and product.op is Op.MUL
        total = mul_add(product.args[0], product.args[1], total) if is_fusable else total + product
    return total


def _block(kernel: Depthwise, writer: KernelWriter) -> list[int]:
    """Grows along the channels, the rows and the columns in turn, for as long as the device stays busy."""
    device, shape, block = writer.device, kernel.output.shape, [1, 1, 1, 1]
    most = _MOST_PRODUCTS // math.prod(kernel.taps) if device.is_gpu else 4
    most = min(most, interval(kernel.output.size)[1] // device.busy_items)
    for axis, sizes in ((3, (4, 2)), (1, (2, 3)), (2, (2, 3))):
        fitting = (
            size for size in sizes if common_factor(size, shape[axis]) == size and math.prod(block) * size <= most
        )
        block[axis] = next(fitting, 1)
    return block
