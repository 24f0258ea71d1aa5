"""Stores each element-wise result in the order of its input.

A transpose is only a view, so in a channels-first model the tensors around a convolution lie channels-last in memory.
An activation that kept to the model's order would have to gather its input, and the next convolution to undo that.
"""

from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Filter, Kernel, Map, Program, Role, View
from nnkiln.compiler.ir.kernels import kernels_in, transform_kernels
from nnkiln.compiler.ir.rewrite import loads, stride_along
from nnkiln.compiler.passes.relocation import Storage, loads_stay_regular, relocate
from nnkiln.compiler.passes.usage import Usage
from nnkiln.graph.sizes import is_long, typical


def follow_input_layouts(program: Program) -> Program:
    usage = Usage(program)
    storages: dict[Buffer, Storage] = {}
    seen: set[Buffer] = set()
    changed: dict[Kernel, Kernel] = {}
    for original in kernels_in(program.steps):
        seen.update(original.reads())
        (kernel,) = relocate(original, storages)
        if isinstance(kernel, Filter):
            kernel = replace(kernel, input=_moved(kernel.input, storages), weights=_moved(kernel.weights, storages))
        elif isinstance(kernel, Map) and kernel.output.buffer not in seen and (order := _input_order(kernel)):
            old, shape = kernel.output, tuple(kernel.output.shape[axis] for axis in order)
            output = View.dense(replace(old.buffer), shape) if old.is_whole else None
            storage = output and Storage(output.transposed([order.index(axis) for axis in range(len(order))]))
            if output and storage and _suits_readers(old.buffer, storage, usage):
                storages[old.buffer] = storage
                kernel = replace(kernel, output=output, indices=tuple(kernel.indices[axis] for axis in order))
        changed[original] = kernel
    return transform_kernels(program, lambda kernel: [changed[kernel]])


def _input_order(kernel: Map) -> list[int] | None:
    """The axes from the slowest to the fastest in the first full-sized input, unless that is how they stand."""
    long_axes = [axis for axis, size in enumerate(kernel.output.shape) if is_long(size)]
    for load in loads(kernel.value):
        strides = {axis: abs(typical(stride_along(load.args[0], kernel.indices[axis])) or 0) for axis in long_axes}
        if load.attr.role is not Role.CONSTANT and all(strides.values()):
            order = sorted(long_axes, key=lambda axis: -strides[axis])
            short_axes = [axis for axis in range(len(kernel.indices)) if axis not in strides]
            return None if order == long_axes else short_axes + order
    return None


def _suits_readers(buffer: Buffer, storage: Storage, usage: Usage) -> bool:
    if not usage.is_private(buffer) or len(usage.writers[buffer]) != 1:
        return False
    for reader in usage.readers[buffer]:
        if not loads_stay_regular(reader, buffer, storage):
            return False
        for view in (reader.input, reader.weights) if isinstance(reader, Filter) else ():
            moved = storage.view(view) if view.buffer is buffer else view
            if moved is None or (view.has_adjacent_channels and not moved.has_adjacent_channels):
                return False
    return True


def _moved(view: View, storages: dict[Buffer, Storage]) -> View:
    moved = storages[view.buffer].view(view) if view.buffer in storages else view
    assert moved is not None
    return moved
