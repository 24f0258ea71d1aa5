"""Lowers a whole model to one program, or refuses it with the names of the operators that stand in the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.backends import reference
from nnkiln.compiler.ir import Buffer, Kernel, Map, Program, Role, View, const
from nnkiln.compiler.ir.kernels import transform_kernels
from nnkiln.compiler.lowering.context import Lowering, buffer_for
from nnkiln.compiler.lowering.registry import HOST_ONLY_TYPES
from nnkiln.graph import Array, Model, ModelError, Tensor, UnsupportedError
from nnkiln.ops import Node
from nnkiln.runtime import footprint
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.placement import MOST_REFUSALS, listing, obstacle, reason_for, where
from nnkiln.runtime.resizing import check_resize
from nnkiln.runtime.settings import Settings
from nnkiln.transform.economy import with_less_work
from nnkiln.transform.specialize import Walk, is_constant

_COPIES_AS_TEXT = 12  # of its weights, at the peak of writing a model out as source
_SMALLEST_WEIGHTS = 256  # elements
_CHANNEL_MULTIPLE = 4  # that a layer keeps: the bytes of a word


@dataclass(frozen=True)
class End:
    """An input or an output, which is a run of elements of one of the program's buffers."""

    tensor: Tensor  # under the name that the user knows
    view: View

    @property
    def nbytes(self) -> int:
        return self.view.size * self.view.buffer.element_bytes


@dataclass(frozen=True)
class Lowered:
    program: Program
    initialisers: tuple[Kernel, ...]
    inputs: tuple[End, ...]
    outputs: tuple[End, ...]

    @property
    def requantises(self) -> bool:
        """Whether a kernel stores narrow integers that it makes from the results of float arithmetic."""
        inexact: set[Buffer] = set()
        for kernel in self.program.kernels():
            floats = [buffer for buffer in kernel.writes() if buffer.dtype.is_float]
            follows = not inexact.isdisjoint(kernel.reads())
            if follows and any(b.dtype.is_integer and b.dtype.bits <= 16 for b in kernel.writes()):
                return True
            if follows or any(buffer.dtype.is_float for buffer in kernel.reads()):
                inexact.update(floats)
        return False


def lower_model(model: Model, signature: str | None, shapes: Mapping[str, Sequence[int]] | None = None) -> Lowered:
    # The engine refuses unknown operators, and runs the model's own initialisation.
    engine = Engine(SharedCode(model, Settings(reference.NAME)), signature, shapes)
    given = engine.inputs
    walk = engine.code.specializer.walk(engine.index, given, engine.state.layout)
    nodes, subgraph = _compilable_nodes(walk, engine), walk.graph.subgraph
    footprint.check_compiling(nodes, copies=_COPIES_AS_TEXT)
    lowering = Lowering(spares_memory=True)
    inputs = {n: View.dense(buffer_for(t, Role.INPUT), t.shape) for n, t in zip(subgraph.inputs, given, strict=True)}
    views = lowering.lower(with_less_work(nodes, subgraph.outputs, _CHANNEL_MULTIPLE), inputs, walk.graph.index)

    def view_of(number: int) -> View:
        tensor = walk.tensors[number]
        if number in views:
            return views[number]
        if tensor.is_variable or tensor.value is None:
            return lowering.state((walk.graph.index, number), tensor)
        return View.constant(tensor.value)

    outputs = _placed_outputs(lowering, [view_of(number) for number in subgraph.outputs])
    renamed = {v.buffer: replace(v.buffer, role=Role.OUTPUT) for v in outputs if v.buffer.role is Role.TEMPORARY}
    outputs = [view.with_buffers(renamed) for view in outputs]
    buffers = (tuple(view.buffer for view in group) for group in (inputs.values(), outputs, lowering.states.values()))
    program = transform_kernels(Program(tuple(lowering.steps), *buffers), lambda k: [k.with_buffers(renamed)])
    starts = ((view, engine.state.array(key, lowering.initial_states[key])) for key, view in lowering.states.items())
    return Lowered(
        program,
        tuple(_initialiser(view.buffer, start) for view, start in starts if view.size),
        tuple(End(tensor, inputs[number]) for tensor, number in zip(given, subgraph.inputs, strict=True)),
        tuple(
            End(replace(walk.tensors[number], name=tensor.name), view)
            for tensor, number, view in zip(engine.outputs, subgraph.outputs, outputs, strict=True)
        ),
    )


def stored_bits(model: Model) -> int:
    """The width in the file of the model's narrowest weights."""
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    return min((t.dtype.bits or 8 for t in tensors if is_constant(t) and t.size >= _SMALLEST_WEIGHTS), default=32)


def is_sparse(model: Model) -> bool:
    return any(tensor.sparsity for subgraph in model.subgraphs for tensor in subgraph.tensors)


def _compilable_nodes(walk: Walk, engine: Engine) -> list[Node]:
    try:
        nodes, unresolved = walk.advance()
        check_resize(engine.subgraph, engine.inputs, nodes)
    except ModelError as error:
        if engine.chosen:
            raise engine.refusal(engine.shapes, error) from None
        raise
    reasons = {node: obstacle(node) for node in nodes}
    if unresolved:
        reasons[unresolved.node] = unresolved.reason
    lines = [f"{where(n.name, n.subgraph, n.index)}: {reason_for(n, why)}" for n, why in reasons.items() if why]
    ends = (tensor for tensor in (*engine.inputs, *engine.outputs) if tensor.dtype in HOST_ONLY_TYPES)
    lines += [f"{tensor.name!r} is a {tensor.dtype} tensor" for tensor in ends]
    if lines:
        raise UnsupportedError(
            f"this model cannot be exported:{listing(lines, MOST_REFUSALS)}\n"
            "Exported code needs a compiled kernel for each operator, and shapes that do not depend on data."
        )
    return nodes


def _placed_outputs(lowering: Lowering, views: list[View]) -> list[View]:
    """An output stays where it is, unless it is scattered or would keep a larger buffer alive."""

    def can_stay(view: View) -> bool:
        wanted = sum(other.size for other in views if other.buffer is view.buffer and other.is_contiguous)
        is_mostly_wanted = view.buffer.role is Role.INPUT or 2 * wanted > view.buffer.size
        return view.is_contiguous and view.buffer.role in (Role.INPUT, Role.TEMPORARY) and is_mostly_wanted

    return [
        view if can_stay(view) else lowering.copy(lowering.temporary(view.dtype, view.shape), view) for view in views
    ]


def _initialiser(state: Buffer, start: Array) -> Kernel:
    source = View.constant(np.reshape(start, -1))
    is_uniform = start.tobytes() == start.tobytes()[: start.itemsize] * start.size
    return Map.of(View.dense(state, source.shape), lambda at: source[const(0) if is_uniform else at])
