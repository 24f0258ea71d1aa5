"""Works out shapes and folds constants, for given input shapes, as far as that goes without computed data.

A `Walk` steps through one subgraph. Each operator is folded, or becomes a node with fixed output shapes, or is
`Unresolved`: then only running it can tell what comes out, and a new walk goes on from there. A shape may hold
sizes that come at run time (`graph.sizes`).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from nnkiln import ops
from nnkiln.graph import DType, Error, Model, ModelError, Operator, OutOfMemory, Shape, Tensor
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.errors import add_note
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_symbolic, make_constant, sampled
from nnkiln.ops import Node, ValueNeeded
from nnkiln.ops.families.control_flow import BRANCHES, CALLERS, LOOPS, callees, chosen_branch
from nnkiln.ops.state import Layout
from nnkiln.transform.liveness import has_effect, live_operators, producers_of
from nnkiln.transform.prompt_length import following_its_input, prompt_length
from nnkiln.transform.size_arithmetic import fold_sizes
from nnkiln.transform.tensor_lists import rewrite_tensor_lists
from nnkiln.transform.weight_only import with_weights_as_stored

_MEASURES = ("SHAPE", "RANK")  # these read no element of their input
_NEVER_CONSTANT = (DType.VARIANT,)
_FOLDED_ELEMENTS = 1 << 16  # a larger result is folded only if it is not much larger than what it is made from
_FOLDED_IN_ALL = 1 << 26  # elements, beyond what weights account for
# An input that gives shapes joins the key of the compiled code by value. One that does so only after some arithmetic
# must be very small, or it is probably data, and each run would compile anew.
KEY_ELEMENTS, _INDIRECT_KEY_ELEMENTS = 256, 8
_MOST_INLINED = 10_000  # callees are inlined, so a few that call each other twice would make code without bound


@frozen(eq=False)
class Body:
    """A called subgraph, all of whose shapes are fixed."""

    index: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    tensors: Sequence[Tensor]
    nodes: Sequence[Node]

    @property
    def shapes(self) -> list[Shape]:
        return [self.tensors[number].shape for number in self.outputs]

    @cached_property
    def size(self) -> int:
        """How many nodes it has, with those of its callees."""
        return len(self.nodes) + sum(body.size for node in self.nodes if isinstance(node, Call) for body in node.bodies)

    def passes_on(self, position: int) -> bool:
        return self.inputs[position] == self.outputs[position]


@frozen(eq=False)
class Call(Node):
    """A control-flow operator with its callees: a loop's test and body, or the branches that may be taken."""

    bodies: tuple[Body, ...] = ()


class Unresolved(Exception):
    def __init__(
        self,
        node: Node,
        reason: str,
        needed: int | None = None,
        selector: int | None = None,
        rounds: Call | None = None,
    ) -> None:
        super().__init__(reason)
        self.node = node
        self.reason = reason
        self.needed = needed  # the tensor whose elements would settle it
        self.selector = selector  # the same, if it chooses a branch
        self.rounds = rounds  # the first, of a loop whose sizes change


class Graph:
    """A rewritten subgraph, with what holds for it at any shapes."""

    def __init__(self, model: Model, index: int) -> None:
        self.index, self._model = index, model
        self.subgraph = with_weights_as_stored(rewrite_tensor_lists(model, index))
        self.constants: dict[int, Tensor] = {}  # folded from the file's constants alone, so all walks share them

    @cached_property
    def live(self) -> list[int]:
        return live_operators(self.subgraph, range(len(self.subgraph.operators)), self.subgraph.outputs)

    @cached_property
    def most_folded(self) -> int:
        """Elements in all. Folded constants are kept, and a chain of operators that each enlarge one has no end."""
        return _FOLDED_IN_ALL + 8 * sum(tensor.size for tensor in self.subgraph.tensors if is_constant(tensor))

    @cached_property
    def prompt_length(self) -> int:
        return prompt_length(self.subgraph, self._model)

    @cached_property
    def producers(self) -> dict[int, Operator]:
        return producers_of(self.subgraph)

    @cached_property
    def last_reads(self) -> dict[int, int]:
        """For each tensor that is read, the position in `live` of its last reader; past the end for an output."""
        operators = self.subgraph.operators
        reads = {number: at for at, index in enumerate(self.live) for number in operators[index].inputs}
        return reads | dict.fromkeys(self.subgraph.outputs, len(self.live))


class Specializer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._graphs: dict[int, Graph] = {}

    def graph(self, index: int) -> Graph:
        if index not in self._graphs:
            self._graphs[index] = Graph(self.model, index)
        return self._graphs[index]

    def forget_folded(self) -> None:
        for graph in list(self._graphs.values()):
            graph.constants = {n: tensor for n, tensor in graph.constants.copy().items() if tensor.size <= KEY_ELEMENTS}

    def walk(self, index: int, arguments: Sequence[Tensor], layout: Layout, nested: bool = False) -> "Walk":
        """A walk from the start of a subgraph, whose inputs have the shapes and any elements of `arguments`."""
        graph = self.graph(index)
        tensors = list(graph.subgraph.tensors)
        for number, argument in zip(graph.subgraph.inputs, arguments, strict=True):
            if is_constant(argument) and not tensors[number].is_variable:
                tensors[number] = replace(
                    tensors[number], shape=argument.shape, data=argument.data, sparsity=argument.sparsity
                )
            elif argument.sizes is not None:
                tensors[number] = replace(tensors[number], shape=argument.shape, sizes=argument.sizes)
            else:
                tensors[number] = tensors[number].with_shape(argument.shape)
        return Walk(self, graph, tensors, layout, nested=nested, prompt_length=graph.prompt_length)


def is_constant(tensor: Tensor) -> bool:
    return tensor.data is not None and not tensor.is_variable


def is_known(tensor: Tensor) -> bool:
    """Without running anything, once the input sizes are."""
    return is_constant(tensor) or tensor.sizes is not None


def is_short_vector(tensor: Tensor) -> bool:
    """Whether its elements can stand for sizes."""
    is_short = not is_symbolic(tensor.size) and tensor.size <= KEY_ELEMENTS
    return is_short and tensor.dtype in (DType.INT32, DType.INT64) and not tensor.is_variable


@dataclass(eq=False)
class Walk:
    specializer: Specializer
    graph: Graph
    tensors: list[Tensor]  # with the shapes and the elements that are known so far
    layout: Layout
    position: int = 0  # in the graph's live operators
    nested: bool = False  # within a branch or a loop, so its operators may never run
    folded: int = 0  # elements
    prompt_length: int = 0  # as stated, within a language model's prefill
    # The tensors that follow from sizes and constants alone but could not be folded, each with those sizes.
    derived: dict[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def is_done(self) -> bool:
        return self.position == len(self.graph.live)

    def resumed(self, shapes: Iterable[tuple[int, Shape]], layout: Layout) -> "Walk":
        """A copy that goes on from here, now that some tensors' shapes are known."""
        tensors = list(self.tensors)
        for number, shape in shapes:
            tensors[number] = tensors[number].with_shape(shape)
        return replace(self, tensors=tensors, layout=layout, derived=dict(self.derived))

    def advance(self) -> tuple[list[Node], Unresolved | None]:
        """Step to the end, or past the first unresolved operator. Returns the nodes before it that must run."""
        nodes: dict[int, Node] = {}
        unresolved, end = None, len(self.graph.live)
        try:
            while not self.is_done:
                if node := self.step():
                    nodes[node.index] = node
        except Unresolved as error:
            unresolved, end = error.with_traceback(None), self.position - 1
        wanted = [number for number, position in self.graph.last_reads.items() if position >= end]
        return [nodes[index] for index in live_operators(self.graph.subgraph, nodes, wanted)], unresolved

    def forget_folded(self) -> None:
        """Once code is made, it has its own form of such weights as were widened or made dense here."""
        stated, outputs = self.graph.subgraph.tensors, set(self.graph.subgraph.outputs)
        for number, tensor in enumerate(self.tensors[: len(stated)]):  # a pause may have added counts
            is_folded = tensor.data is not None and stated[number].data is None and number not in outputs
            if is_folded and tensor.size > KEY_ELEMENTS:
                self.tensors[number] = replace(tensor, data=None)
        self.specializer.forget_folded()

    def step(self) -> Node | None:
        """Take the next operator, and return its node unless nothing is left of it to run."""
        check_time()
        index = self.graph.live[self.position]
        self.position += 1
        operator = self.graph.subgraph.operators[index]
        constants = [tensor for tensor in map(self.graph.constants.get, operator.outputs) if tensor]
        if constants and len(constants) == len(operator.outputs):
            self.folded += sum(tensor.size for tensor in constants)
            self._set(operator, constants)
            return None
        node = ops.bind(operator, index, self.tensors, self.specializer.model.subgraphs, self.graph.index)
        if self.prompt_length and operator.inputs:
            node = following_its_input(node, self.graph.subgraph.tensors[operator.inputs[0]].shape, self.prompt_length)
        try:
            shapes = ops.output_shapes(node)
        except ValueNeeded as error:
            tensor = node.input(error.position)
            if self.nested or not is_short_vector(tensor):  # else a pause can wait for it, at any sizes
                self.fix_sizes_behind([operator.inputs[error.position]])
            reason = f"its output's shape depends on the elements of {tensor.name!r}"
            raise Unresolved(node, reason, operator.inputs[error.position]) from None
        except ModelError as error:  # a constant is usually what forbids a new input size
            if fixed := [str(tensor) for tensor in node.inputs if tensor is not None and is_constant(tensor)]:
                add_note(error, f"(with the constant{'s' * (len(fixed) > 1)} {', '.join(fixed[:3])})")
            raise
        node = ops.with_output_shapes(node, shapes)
        is_fixed = all(shape is not None for shape in shapes)
        if self._fold(node, is_fixed):
            return None
        if node.name == "CALL_ONCE":
            if callees(operator)[0] in self.layout.called_once:
                return None
            raise Unresolved(node, "it is not at the start of the model")
        if node.name in CALLERS:
            node = self._call(node)
        elif node.name in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            node = self._access(node)
        elif not is_fixed:
            raise Unresolved(node, "its output's shape depends on its data")
        self._set(operator, node.outputs)
        return node

    def fix_sizes_behind(self, numbers: Iterable[int]) -> None:
        """The elements of these tensors are needed. Where constant sizes would give them, make those constants."""
        for number in numbers:
            if not is_symbolic(self.tensors[number].size):
                make_constant(self.derived.get(number, ()))

    def deciding_inputs(self, needed: int) -> set[int]:
        """The subgraph's inputs that the tensor `needed` follows from, if those are fit to be a key; else none."""
        subgraph, inputs, seen, pending = self.graph.subgraph, set(), set(), [needed]
        while pending:
            number = pending.pop()
            if number in seen or number < 0 or number in self.derived or is_known(tensor := self.tensors[number]):
                continue
            seen.add(number)
            if producer := self.graph.producers.get(number):
                if has_effect(producer, subgraph) or tensor.size > KEY_ELEMENTS:
                    return set()
                pending += producer.inputs
                continue
            is_index = tensor.dtype.is_integer and tensor.dtype.bits >= 32
            most = KEY_ELEMENTS if number == needed else _INDIRECT_KEY_ELEMENTS if is_index else 1
            if not is_index and is_short_vector(self.tensors[needed]):
                return set()  # each value would get code of its own, where a pause needs none
            if tensor.is_variable or tensor.size > most or tensor.dtype.numpy.hasobject:
                return set()
            inputs.add(number)
        return inputs

    def _set(self, operator: Operator, outputs: Sequence[Tensor]) -> None:
        for number, tensor in zip(operator.outputs, outputs, strict=True):
            self.tensors[number] = tensor

    def _fold(self, node: Node, fixed: bool) -> bool:
        given = [tensor for tensor in node.inputs if tensor is not None]
        numbers = [number for number in node.operator.inputs if number >= 0]
        if node.name not in _MEASURES and not all(is_known(self.tensors[n]) or n in self.derived for n in numbers):
            return False
        if has_effect(node.operator, self.graph.subgraph) or any(t.dtype in _NEVER_CONSTANT for t in node.outputs):
            return False
        if node.name in _MEASURES:
            sizes = given[0].shape
            node = replace(node, inputs=sampled(node.inputs)) if node.name == "RANK" else node
        else:
            sizes = tuple({size: None for n in numbers for size in self.tensors[n].sizes or self.derived.get(n, ())})
        if is_symbolic(*sizes) and node.name != "RANK":
            is_open = not fixed or (node.name != "SHAPE" and not all(map(is_known, given)))
            if outputs := None if is_open else fold_sizes(node):
                self._set(node.operator, outputs)
            else:
                self.derived.update(dict.fromkeys(node.operator.outputs, sizes))
            return bool(outputs)
        elements = sum(t.size for t in node.outputs)
        if fixed and elements > max(_FOLDED_ELEMENTS, 4 * sum(t.size for t in given)):
            return False
        if fixed and elements > KEY_ELEMENTS and self.folded + elements > self.graph.most_folded:
            return False
        try:
            arrays = ops.evaluate(node)
        except OutOfMemory:  # what is compiled is cached, and must not depend on the memory at hand
            raise
        except Error:
            return False  # it fails if and when it runs
        outputs = [tensor.with_value(array) for tensor, array in zip(node.outputs, arrays, strict=True)]
        self._set(node.operator, outputs)
        self.folded += sum(tensor.size for tensor in outputs)
        original = self.graph.subgraph.tensors
        if all(n < 0 or is_constant(original[n]) or n in self.graph.constants for n in node.operator.inputs):
            self.graph.constants.update(zip(node.operator.outputs, outputs, strict=True))
        return True

    def _access(self, node: Node) -> Node:
        handle = node.constant(0)
        if handle is None:
            raise Unresolved(node, "its variable is chosen at run time")
        held = next((entry for entry in self.layout.variables if entry[0] == handle.item()), None)
        if node.name == "READ_VARIABLE":
            if held is None or held[2] != node.output.dtype.numpy:
                raise Unresolved(node, "its variable has no value of that type yet")
            return ops.with_output_shapes(node, [held[1]])
        entry = handle.item(), tuple(map(int, node.input(1).shape)), node.input(1).dtype.numpy
        if held is None and not self.nested:
            self.layout = replace(self.layout, variables=self.layout.variables | {entry})
        elif held != entry:
            raise Unresolved(node, "it changes its variable's shape")
        return node

    def _call(self, node: Node) -> Call:
        called, arguments = callees(node.operator), [node.input(at) for at in range(len(node.inputs))]
        if node.name in BRANCHES:
            arguments, selector = arguments[1:], node.constant(0)
            called = called if selector is None else (called[chosen_branch(node, selector)],)
        elif node.name in LOOPS:
            body = self.specializer.graph(called[1]).subgraph
            invariant = (before == after for before, after in zip(body.inputs, body.outputs, strict=True))
            arguments = [
                t if kept else replace(t, data=None, sizes=None) for t, kept in zip(arguments, invariant, strict=True)
            ]
        bodies = tuple(self._body(node, index, arguments) for index in called)
        if sum(body.size for body in bodies) > _MOST_INLINED:
            raise Unresolved(node, "it calls too many operators to compile as one")
        shapes = bodies[-1].shapes
        if node.name in LOOPS:
            if bodies[0].tensors[bodies[0].outputs[0]].size != 1:
                raise Unresolved(node, "its condition is not one element")
            if shapes != [tensor.shape for tensor in arguments]:
                keeps_ranks = list(map(len, shapes)) == [tensor.rank for tensor in arguments]
                rounds = Call(**vars(node), bodies=bodies) if keeps_ranks else None
                raise Unresolved(node, "its shapes change from one iteration to the next", rounds=rounds)
        elif any(body.shapes != shapes for body in bodies):
            flag = node.operator.inputs[0] if node.name == "IF" else None
            raise Unresolved(node, "its branches give different shapes", selector=flag)
        return Call(**vars(ops.with_output_shapes(node, shapes)), bodies=bodies)

    def _body(self, caller: Node, index: int, arguments: Sequence[Tensor]) -> Body:
        walk = self.specializer.walk(index, arguments, self.layout, nested=True)
        walk.prompt_length = self.prompt_length
        try:
            nodes, unresolved = walk.advance()
        except OutOfMemory:
            raise
        except Error as error:  # it is raised if and when the subgraph runs
            make_constant(size for tensor in arguments for size in tensor.shape)  # the user reads their shapes
            raise Unresolved(caller, f"in subgraph {index}, {error}") from None
        if unresolved:
            raise Unresolved(caller, f"in subgraph {index}, {unresolved.node}: {unresolved.reason}")
        subgraph = walk.graph.subgraph
        if any(subgraph.tensors[number].is_variable for number in (*subgraph.inputs, *subgraph.outputs)):
            raise Unresolved(caller, f"subgraph {index} takes or gives a variable tensor")
        return Body(index, subgraph.inputs, subgraph.outputs, walk.tensors, nodes)
