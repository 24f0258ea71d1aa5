"""Android's Neural Networks API, to feature level 8.

    model = nnapi.Model()
    x, y = (model.add_operand(nnapi.OperandCode.TENSOR_FLOAT32, [2, 3]) for _ in range(2))
    model.add_operation(nnapi.OperationCode.RELU, [x], [y])
    model.identify_inputs_and_outputs([x], [y])
    model.finish()
    compilation = nnapi.Compilation(model)
    compilation.finish()
    (result,) = compilation.run(array)

Each class stands for the C type of its name, with the same life cycle. A call that fails raises `Error`.
"""

from nnkiln.nnapi.codes import (
    DeviceTypeCode,
    DurationCode,
    FeatureLevelCode,
    FuseCode,
    OperandCode,
    OperationCode,
    PaddingCode,
    PreferenceCode,
    PriorityCode,
    ResultCode,
)
from nnkiln.nnapi.compilation import Compilation
from nnkiln.nnapi.device import Device, devices
from nnkiln.nnapi.errors import Error
from nnkiln.nnapi.event import Event
from nnkiln.nnapi.execution import Burst, Execution
from nnkiln.nnapi.memory import Memory, MemoryDesc
from nnkiln.nnapi.model import Model
from nnkiln.nnapi.operands import OperandType

__all__ = [
    "Burst", "Compilation", "Device", "DeviceTypeCode", "DurationCode", "Error", "Event", "Execution",
    "FeatureLevelCode", "FuseCode", "Memory", "MemoryDesc", "Model", "OperandCode", "OperandType", "OperationCode",
    "PaddingCode", "PreferenceCode", "PriorityCode", "ResultCode", "devices",
]  # fmt: skip
