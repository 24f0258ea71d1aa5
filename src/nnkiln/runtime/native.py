"""A run as one call that C can repeat without Python, on arrays that stay where they are."""

from collections.abc import Mapping, Sequence

import numpy as np

from nnkiln.backends.cpu.host.executable import Context, CpuExecutable
from nnkiln.codegen.llvm.context import FIRST_ARGUMENT_BASE, Slot
from nnkiln.graph import Array
from nnkiln.graph.frozen import frozen
from nnkiln.runtime.engine import Engine
from nnkiln.runtime.execution import state_arguments
from nnkiln.runtime.steps import Region


@frozen(eq=False)
class NativeCall:
    """Make the copies, and then call `int32 function(context.address)`. It holds until the state's layout changes."""

    copies: Sequence[tuple[Array, Array]]  # to the first from the second
    function: int
    context: Context
    executable: CpuExecutable
    arguments: Sequence[object]  # kept alive

    def error(self, status: int) -> BaseException:
        return self.executable.error(status, self.context)


def native_call(engine: Engine, arrays: Mapping[int, Array], must_stop: int) -> NativeCall | None:
    """`arrays` has a dense one for each input and output, by tensor. `int32 must_stop(void)` may end a long run.

    None unless the model is one region of the CPU's code, whose shapes follow from those of its inputs.
    """
    subgraph, state = engine.subgraph, engine.state
    if engine.code.stages.by_value(engine.index):
        return None
    with engine.turn():
        stage = engine.stage([arrays[number].shape for number in subgraph.inputs], None)
    region, tensors = stage.steps[0] if len(stage.steps) == 1 else None, stage.walk.tensors
    if not isinstance(region, Region) or not isinstance(executable := region.executable, CpuExecutable):
        return None
    if stage.pause or stage.unresolved or stage.walk.layout != state.layout:
        return None
    ends = [*region.inputs, *region.outputs]
    others = set(subgraph.outputs) - {*region.outputs, *subgraph.inputs}
    constants = {
        number: np.ascontiguousarray(value) for number in others if (value := tensors[number].value) is not None
    }
    if (
        any(tensors[number].is_variable for number in (*subgraph.inputs, *subgraph.outputs))
        or constants.keys() != others
    ):
        return None
    if any(number not in arrays or arrays[number].shape != tensors[number].shape for number in (*ends, *others)):
        return None
    arguments = [*map(arrays.__getitem__, ends), *state_arguments(region, state)]
    context = executable.new_context()
    context.fit(executable.raw_image)
    context.slots[Slot.POLL] = must_stop
    for position, array in enumerate(arguments, FIRST_ARGUMENT_BASE):
        assert isinstance(array, np.ndarray)
        context.bases[position] = array.ctypes.data
    copies = [
        (arrays[ends[len(region.inputs) + output]], arrays[ends[input]]) for output, input in region.updates.items()
    ]
    copies += [(arrays[number], value) for number, value in constants.items()]
    return NativeCall(copies, executable.address("run"), context, executable, arguments)
