"""Lowers nodes one by one, keeping track of the view that holds each tensor."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from nnkiln.compiler.ir import Buffer, Expr, Origin, Role, Type, Value, View, const, ravel, select
from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.compiler.lowering.emitter import Emitter
from nnkiln.compiler.lowering.numerics.gates import Gates
from nnkiln.compiler.lowering.numerics.subnormals import subnormals_of
from nnkiln.compiler.lowering.registry import rule_for
from nnkiln.graph import DType, Shape, Tensor
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.frozen import frozen
from nnkiln.ops import Node, definition_of
from nnkiln.transform.economy.editing import operators_of

_T = TypeVar("_T")


@frozen
class Padded:
    """A tensor that is `source` with a border of `fill`. A filter can read `source` instead, and spare the copy."""

    source: View
    before: Shape
    fill: float


def buffer_for(tensor: Tensor, role: Role) -> Buffer:
    return Buffer(DType.of(tensor.dtype.numpy), tensor.size, role, tensor.name)


def origins_of(node: Node, subgraph: int) -> tuple[Origin, ...]:
    inputs, outputs = (tuple(t.shape for t in ends if t and t.data is None) for ends in (node.inputs, node.outputs))
    subnormals = subnormals_of(node)
    return tuple(Origin(subgraph, *operator, inputs, outputs, subnormals) for operator in sorted(operators_of(node)))


class Lowering(Emitter):
    """What a rule works with. It reads `input(k)`, and for each output fills `output(k)` or calls `bind`.

    A tensor's buffer never changes once its rule is done, so views of it stay true. State does change: copy it
    rather than bind a view of it.
    """

    def __init__(self, *, spares_memory: bool = False, bits_by_bytes: int | None = None) -> None:
        super().__init__()
        self.spares_memory = spares_memory  # where a rule can choose between that and speed
        # For a target that reads a `StoredMatrix`: the widest weights that it multiplies with bytes, not with int16.
        self.bits_by_bytes = bits_by_bytes
        self.matrices: dict[Hashable, StoredMatrix | None] = {}
        self.states: dict[Hashable, View] = {}
        self.initial_states: dict[Hashable, Tensor] = {}
        self.padded: dict[View, Padded] = {}
        self.gates = Gates()
        self.subgraph = 0
        self._views: dict[int, View] = {}
        self._derived: dict[Hashable, Any] = {}
        self._node: Node

    def input(self, position: int) -> View:
        number, tensor = self._node.operator.inputs[position], self._node.input(position)
        if number not in self._views:
            if tensor.is_variable:
                return self.state((self.subgraph, number), tensor)
            if tensor.sizes is not None:
                return self.known(tensor)  # afresh, as this may be within a branch
            self._views[number] = self.known(tensor)
        return self._views[number]

    def known(self, tensor: Tensor) -> View:
        """A constant, or a tensor whose elements are run-time sizes."""
        if tensor.sizes is None:
            if tensor.bytes_to_decode:
                unpack: Any = partial(getattr, tensor, "value")
                return View.dense(Buffer.unpacked(tensor.dtype.numpy, tensor.size, unpack, tensor.name), tensor.shape)
            assert tensor.value is not None
            return View.constant(tensor.value, tensor.name)
        first, *others = (const(size, Type.of(tensor.dtype)) for size in tensor.sizes)

        def element(*at: Expr) -> Expr:
            flat, value = ravel(at, tensor.shape), first
            for position, size in enumerate(others, 1):
                value = select(flat.equals(position), size, value)
            return value

        return self.compute(tensor.dtype, tensor.shape, element)

    def once(self, position: int, *key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` derives from an input, shared with the subgraph's other nodes that ask by the same `key`."""
        if self._node.input(position).is_variable:
            return make()
        if (key := (self._node.operator.inputs[position], *key)) not in self._derived:
            self._derived[key] = make()
        return cast("_T", self._derived[key])

    def optional(self, position: int) -> View | None:
        return None if self._node.optional(position) is None else self.input(position)

    def output(self, position: int = 0, shape: Sequence[int] | None = None) -> View:
        """A dense view to write an output to, in its own shape or in `shape`."""
        number, tensor = self._node.operator.outputs[position], self._node.outputs[position]
        if number not in self._views:
            self._views[number] = View.dense(buffer_for(tensor, Role.TEMPORARY), tensor.shape)
        return View.dense(self._views[number].buffer, tensor.shape if shape is None else shape)

    def bind(self, view: View, position: int = 0) -> None:
        """Make an output the elements of `view`, reshaped as needed, at no cost."""
        tensor = self._node.outputs[position]
        assert view.dtype.numpy == tensor.dtype.numpy
        if view.buffer.role is Role.STATE:
            self.copy(self.output(position, view.shape), view)
        else:
            self._views[self._node.operator.outputs[position]] = self.reshape(view, tensor.shape)

    def copy(self, output: View, source: View) -> View:
        """A loop has some operators update their input in place, by giving them that as their output."""
        return output if output == source else super().copy(output, source)

    def elementwise(self, function: Callable[..., Value], *operands: View) -> None:
        """Fill the first output with `function` of the operands' elements, which broadcast."""
        output = self.output()
        views = [operand.broadcast_to(output.shape) for operand in operands]
        self.map(output, lambda *at: function(*(view[at] for view in views)))

    def state(self, key: Hashable, tensor: Tensor) -> View:
        """The storage that lasts between runs under `key`. A variable tensor's key is (subgraph, tensor index)."""
        if key not in self.states:
            self.states[key] = View.dense(buffer_for(tensor, Role.STATE), tuple(map(int, tensor.shape)))
            self.initial_states[key] = tensor
        return self.states[key]

    def memory(self, initial: Tensor) -> View:
        """This operator's own storage, which lasts between runs. `Node.memory` is the same."""
        return self.state(self._node.memory_key, initial)

    def lower(self, nodes: Iterable[Node], given: Mapping[int, View], subgraph: int = 0) -> dict[int, View]:
        """Emit `nodes` of one subgraph, with `given` tensors at hand. Returns the view of each tensor by its index."""
        outer = self._views, self._derived, self.subgraph, self.origins, getattr(self, "_node", None)
        views = self._views = dict(given)
        self._derived, self.subgraph = {}, subgraph
        for node in nodes:
            check_time()
            self._node, self.origins = node, origins_of(node, subgraph)
            if definition_of(node.name).pure and not any(tensor.size for tensor in node.outputs):
                for position in range(len(node.outputs)):
                    self.output(position)
            else:
                rule = rule_for(node.name)
                assert rule is not None
                rule.emit(node, self)
        self._views, self._derived, self.subgraph, self.origins = outer[:4]
        if outer[4] is not None:
            self._node = outer[4]
        return views
