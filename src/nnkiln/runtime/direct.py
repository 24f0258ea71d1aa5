"""The short way through `run`, for a model that is one compiled region and arrays that need no conversion.

Small models take ten microseconds, so each attribute look-up here counts.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from numpy import empty, may_share_memory, ndarray

from nnkiln.backends.interface import Call
from nnkiln.graph import Array, memory
from nnkiln.graph.deadlines import is_timed
from nnkiln.ops.state import State
from nnkiln.runtime.arguments import DENSE, OWNED, is_same_memory, overlap
from nnkiln.runtime.execution import state_arguments, with_updates
from nnkiln.runtime.locks import Turns
from nnkiln.runtime.steps import Region, Stage

# Takes the inputs and `out`. Gives the outputs, or None before anything has run if the long way must be taken.
Direct: TypeAlias = Callable[[tuple[Any, ...], Any], list[Array] | None]

_WRITEABLE = DENSE | 0x400
_FEW_PAIRS = 24  # of arrays, which are quicker to compare than to sort


def decline(inputs: tuple[Any, ...], out: Any) -> None:
    return None


def direct_call(region: Region, state: State, turns: Turns | None, timer: Call | None = None) -> Direct:
    """The short way to run a network that is all in `region`. `turns` guards the state, if there is any."""
    executable, states = with_updates(region, timer or region.executable), state_arguments(region, state)
    wanted, made = ([(t.shape, t.dtype.numpy) for t in ends.values()] for ends in (region.inputs, region.outputs))
    execute = getattr(executable, "__call__")  # noqa: B009, B004 (a bound method is quicker to call than an object)
    count, updated = len(wanted), {input: output for output, input in region.updates.items()}
    is_few = not updated and len(made) * (count + len(made)) <= _FEW_PAIRS

    def call(inputs: tuple[Any, ...], out: Any) -> list[Array] | None:
        if len(inputs) != count:
            return None
        position = 0
        for shape, dtype in wanted:
            x = inputs[position]
            if type(x) is not ndarray or x.shape != shape or x.dtype != dtype or x.flags.num & DENSE != DENSE:
                return None
            position += 1  # noqa: SIM113 (cheaper than zip or enumerate)
        outputs = []
        if out is None:
            for shape, dtype in made:
                outputs.append(empty(shape, dtype))
        elif type(out) in (list, tuple) and len(out) == len(made):
            for shape, dtype in made:
                y = out[len(outputs)]
                if type(y) is not ndarray or y.shape != shape or y.dtype != dtype:
                    return None
                flags = y.flags.num
                if flags & _WRITEABLE != _WRITEABLE:
                    return None
                for other in (*inputs, *outputs) if is_few else ():  # two that each own their memory cannot overlap
                    if other is y or (
                        (flags & OWNED != OWNED or other.base is not None) and may_share_memory(other, y)
                    ):
                        return None
                outputs.append(y)
            if not is_few:
                read = [x for at, x in enumerate(inputs) if not (at in updated and is_same_memory(x, out[updated[at]]))]
                if overlap(outputs, read):
                    return None
        else:
            return None
        execute((*inputs, *outputs, *states))
        return outputs

    nbytes = sum(tensor.nbytes for tensor in region.outputs.values())
    direct = call if nbytes < memory.UNCHECKED_BYTES else _checking_memory(call, nbytes)
    return _in_turn(direct, state, turns)


def routed_call(
    run: Callable[[tuple[int, ...], tuple[Array, ...]], list[Array] | None],
    stage: Stage,
    state: State,
    turns: Turns | None,
) -> Direct:
    """The short way to `run` a route, for the inputs that `stage` is the first for."""
    tensors = [stage.walk.tensors[number] for number in stage.walk.graph.subgraph.inputs]
    wanted, numbers = [(tensor.shape, tensor.dtype.numpy) for tensor in tensors], stage.source[1]
    count = len(wanted)

    def call(inputs: tuple[Any, ...], out: Any) -> list[Array] | None:
        if out is not None or len(inputs) != count:
            return None
        position = 0
        for shape, dtype in wanted:
            x = inputs[position]
            if type(x) is not ndarray or x.shape != shape or x.dtype != dtype or x.flags.num & DENSE != DENSE:
                return None
            position += 1  # noqa: SIM113
        return run(numbers, inputs)

    return _in_turn(call, state, turns)


def _in_turn(direct: Direct, state: State, turns: Turns | None) -> Direct:
    if turns is None:
        return direct
    layout = state.layout

    def call_in_turn(inputs: tuple[Any, ...], out: Any) -> list[Array] | None:
        if is_timed():  # the long way waits for its turn no longer than it may
            return None
        with turns.lock:
            return direct(inputs, out) if state.layout is layout else None

    return call_in_turn


def _checking_memory(call: Direct, nbytes: int) -> Direct:
    def checked(inputs: tuple[Any, ...], out: Any) -> list[Array] | None:
        memory.require(nbytes * (out is None), "the outputs")
        return call(inputs, out)

    return checked


def rewired_call(stage: Stage, state: State, turns: Turns | None) -> Direct | None:
    """The short way for one region that leaves an input unused, or whose outputs are repeated, given or constant.

    The stage must not depend on the inputs' values.
    """
    subgraph, tensors = stage.walk.graph.subgraph, stage.walk.tensors
    region = stage.steps[0] if len(stage.steps) == 1 else None
    ends = [tensors[number] for number in (*subgraph.inputs, *subgraph.outputs)]
    if not isinstance(region, Region) or stage.pause or any(t.is_variable or t.dtype.numpy.hasobject for t in ends):
        return None
    if sum(tensors[number].nbytes for number in subgraph.outputs) >= memory.UNCHECKED_BYTES:
        return None
    inner, numbers = direct_call(region, state, turns), subgraph.inputs
    wanted = [(tensors[number].shape, tensors[number].dtype.numpy) for number in numbers]
    used = [numbers.index(number) for number in region.inputs]
    others = [number for number in subgraph.outputs if number not in region.outputs and number not in numbers]
    constants = {number: value for number in others if (value := tensors[number].value) is not None}
    if constants.keys() != set(others):
        return None
    places = {number: at for at, number in enumerate((*region.outputs, *numbers, *constants))}
    sources = [
        (places[number], number not in region.outputs or number in subgraph.outputs[:at])
        for at, number in enumerate(subgraph.outputs)
    ]

    def call(inputs: tuple[Any, ...], out: Any) -> list[Array] | None:
        if out is not None or [type(x) is ndarray and (x.shape, x.dtype) for x in inputs] != wanted:
            return None
        results = inner(tuple([inputs[at] for at in used]), None)
        if results is None:
            return None
        arrays = (*results, *inputs, *constants.values())
        return [arrays[at].copy() if is_shared else arrays[at] for at, is_shared in sources]

    return call
