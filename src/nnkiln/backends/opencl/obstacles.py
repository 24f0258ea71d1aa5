"""Which operators a device should leave to the CPU. Their kernels tell, so no operator is named here."""

from nnkiln.backends.opencl.codegen import generate_kernel
from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.dialect import OpenClC
from nnkiln.backends.opencl.kernels.routine import serial_statements
from nnkiln.backends.opencl.soft_doubles import can_emulate, has_doubles
from nnkiln.backends.opencl.writer import KernelWriter
from nnkiln.compiler.ir import Routine
from nnkiln.compiler.ir.rewrite import walk
from nnkiln.compiler.ir.statements import expressions_in
from nnkiln.compiler.lowering import lower_region
from nnkiln.compiler.passes.integer_rescale import without_double_rescales
from nnkiln.graph import DType
from nnkiln.ops import Node

# One work-item of a GPU takes a few milliseconds for these, which is far more than a trip to the CPU and back.
MOST_SERIAL_STATEMENTS = 20_000
_MOST_FUSED_LOOPS = 4  # as in a layer norm


def obstacle(node: Node, device: Device, bits_by_bytes: int | None) -> str:
    operands = zip(node.operator.inputs, node.inputs, strict=True)
    inputs = {number: t for number, t in operands if t is not None and t.data is None and not t.is_variable}
    program = without_double_rescales(lower_region([node], inputs, (), node.subgraph, bits_by_bytes)[0])
    for kernel in program.kernels():
        if not device.has_double:
            values = expressions_in(kernel.body) if isinstance(kernel, Routine) else [kernel.value]
            is_stored = any(buffer.dtype is DType.FLOAT64 for buffer in kernel.writes())
            if is_stored or any(has_doubles(part) and not can_emulate(part) for part in walk(*values)):
                return "it computes in float64, which the device lacks"
        if isinstance(kernel, Routine) and serial_statements(kernel) > MOST_SERIAL_STATEMENTS:
            return "it is a long run of steps that cannot be done in parallel"
        if not device.has_long_loops:
            code = generate_kernel(kernel, KernelWriter(OpenClC(device)), half=False)
            if _MOST_FUSED_LOOPS * code.loop_rounds > device.most_loop_rounds:
                return "its loops are longer than the driver runs"
    return ""
