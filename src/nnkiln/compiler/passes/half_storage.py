"""Half precision: the weights of float filters, and the tensors that pass between them, are stored in 16 bits."""

from dataclasses import replace

import numpy as np

from nnkiln.compiler.ir import Buffer, Contraction, Filter, Kernel, Map, Program
from nnkiln.compiler.ir.kernels import Layer, transform_kernels
from nnkiln.compiler.passes.usage import Usage
from nnkiln.graph import DType

_GREATEST = float(np.finfo(np.float16).max)


def with_half_storage(program: Program) -> Program:
    usage, renamed = Usage(program), {}
    for kernel in program.kernels():
        for buffer in (kernel.input.buffer, kernel.weights.buffer) if isinstance(kernel, Filter) else ():
            if (
                buffer.dtype is not DType.FLOAT32
                or buffer in renamed
                or any(map(_needs_floats, usage.readers[buffer] + usage.writers[buffer]))
            ):
                continue
            if usage.is_private(buffer):
                renamed[buffer] = replace(buffer, dtype=DType.FLOAT16)
            elif buffer.data is not None and np.abs(buffer.data).max() <= _GREATEST:
                renamed[buffer] = Buffer.constant(buffer.data.astype(np.float16), buffer.name)
    return transform_kernels(program, lambda kernel: [kernel.with_buffers(renamed)])


def _needs_floats(kernel: Kernel) -> bool:
    """Renaming its buffers would not reach all that reads them."""
    is_stored = isinstance(kernel, Contraction) and kernel.stored
    return bool(isinstance(kernel, Layer) or is_stored or (isinstance(kernel, Map) and kernel.schedule))
