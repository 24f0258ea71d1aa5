"""Which of a model's operations a device runs by itself, as far as can be told before any input is known."""

from nnkiln import graph
from nnkiln.nnapi.device import Device
from nnkiln.nnapi.operands import Definition, Lifetime, Operation
from nnkiln.nnapi.translation import Question, translate
from nnkiln.nnapi.validation import may_omit_an_input
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.settings import Settings


def supported_operations(model: Definition, device: Device) -> list[bool]:
    return [_is_supported(operation, device) for operation in sorted(model.operations, key=lambda each: each.index)]


def _alone(operation: Operation) -> Definition:
    """A model of just this operation, whose inputs are the operands that it does not get as constants."""
    computed = (Lifetime.INPUT, Lifetime.TEMPORARY, Lifetime.OUTPUT)
    inputs = tuple(operand for operand in dict.fromkeys(operation.inputs) if operand.lifetime in computed)
    return Definition([], [operation], inputs, operation.outputs)


def _is_supported(operation: Operation, device: Device) -> bool:
    model = _alone(operation)
    try:
        # Strict, and without compiling: the engine only looks over what it would have to run.
        Engine(SharedCode(translate(model).graph, Settings(device.backend, 1, strict=True)))
    except Question:
        return True  # it takes any value that is valid
    except graph.ModelError:
        return may_omit_an_input(model)  # an input that does not fit may yet be left out
    except graph.Error:
        return False
    return True
