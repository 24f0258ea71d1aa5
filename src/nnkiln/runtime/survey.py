"""Looks over everything that a subgraph may run, before anything does, and refuses all that it must at once.

Past an operator whose output shapes only a run can tell, the survey goes on with the shapes in the file. Those are
guesses: they still show an unsupported type or option, but a contradiction among them proves nothing.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nnkiln import ops
from nnkiln.backends.interface import Backend
from nnkiln.graph import (
    CUSTOM_PREFIX,
    UNKNOWN_PREFIX,
    Fault,
    Model,
    ModelError,
    Operator,
    Shape,
    Tensor,
    UnsupportedError,
)
from nnkiln.graph.frozen import frozen
from nnkiln.ops.families.control_flow import BRANCHES, CALLERS, callees
from nnkiln.ops.state import Layout
from nnkiln.runtime.costs import multiply_adds
from nnkiln.runtime.placement import (
    MOST_REFUSALS,
    compiled_pause,
    grows_compiled,
    listing,
    never_compiles,
    obstacle,
    reason_for,
)
from nnkiln.transform.specialize import Specializer, Unresolved, Walk

_LISTED_PLACES = 3


@frozen
class OperatorSummary:
    output_shapes: tuple[Shape | None, ...]  # None where only a run can tell
    multiply_adds: int = 0


@dataclass
class Survey:
    """What is known of a subgraph at some input shapes."""

    operators: list[OperatorSummary] = field(default_factory=list)
    output_shapes: list[Shape] = field(default_factory=list)
    fallbacks: dict[tuple[int, int], str] = field(default_factory=dict)
    by_value: set[int] = field(default_factory=set)  # the inputs that shapes depend on
    contradiction: str = ""  # why it cannot run at these shapes
    is_stateful: bool = False  # any subgraph of the model


def survey(
    specializer: Specializer, index: int, shapes: Sequence[Shape], layout: Layout, backend: Backend | None
) -> Survey:
    subgraph = specializer.model.subgraphs[index]
    inputs = [subgraph.tensors[number].with_shape(shape) for number, shape in zip(subgraph.inputs, shapes, strict=True)]
    surveyor = _Surveyor(specializer, layout, backend)
    result = surveyor.visit(index, inputs, is_guess=False)
    if surveyor.refusals:
        lines = [_line(problem, places) for problem, places in surveyor.refusals.items()]
        raise UnsupportedError(f"nnkiln cannot run this model:{listing(lines, MOST_REFUSALS)}")
    result.contradiction = surveyor.contradiction
    result.is_stateful = _is_stateful(specializer.model)
    return result


def _is_stateful(model: Model) -> bool:
    known = ops.definitions()
    for subgraph in model.subgraphs:
        impure = [known[op.name] for op in subgraph.operators if op.name in known and not known[op.name].pure]
        if any(d.name == "CALL_ONCE" or not (d.name in CALLERS or d.is_python) for d in impure):
            return True
        if any(tensor.is_variable for tensor in subgraph.tensors):
            return True
    return False


def _line(problem: tuple[str, str], places: list[str]) -> str:
    more = f" and {len(places) - _LISTED_PLACES} more" if len(places) > _LISTED_PLACES else ""
    name = problem[0] if problem[0].isprintable() else repr(problem[0])
    return f"{name} (operator{'s' * (len(places) > 1)} {', '.join(places[:_LISTED_PLACES])}{more}): {problem[1]}"


def _why_missing(name: str) -> str:
    custom = name.removeprefix(CUSTOM_PREFIX)
    if name.startswith(UNKNOWN_PREFIX):
        return "this builtin operator is newer than nnkiln. Upgrade nnkiln, or use an older converter."
    if name.startswith("BCQ_"):
        return (
            "Samsung publishes neither the order of its weights' bits nor a kernel, so any result would be a guess. "
            "Compile the model with ONE again, without the option fuse_bcq."
        )
    if name == "RUN_MODEL":
        return (
            "onert uses it only to call a binary for Samsung's NPU. Use the model from before it was compiled for that."
        )
    if custom == name:
        return "nnkiln does not implement this builtin operator."
    if custom == "edgetpu-custom-op":
        return (
            "the model was compiled for a Coral Edge TPU, and only that chip can run it. "
            "Use the model from before edgetpu_compiler, usually the file without '_edgetpu' in its name."
        )
    if custom.startswith("Flex"):
        return (
            "this is a TensorFlow operator that needs the Flex delegate. Convert the model with builtin operators "
            f"only (without SELECT_TF_OPS), or supply it in Python with nnkiln.custom_operator({custom!r})."
        )
    return f"nnkiln does not know this custom operator. Supply it in Python with nnkiln.custom_operator({custom!r})."


class _Surveyor:
    def __init__(self, specializer: Specializer, layout: Layout, backend: Backend | None) -> None:
        self._specializer, self._layout, self._backend = specializer, layout, backend
        self._visited: set[int] = set()
        self.refusals: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        self.contradiction = ""

    def visit(self, index: int, arguments: Sequence[Tensor], is_guess: bool) -> Survey:
        self._visited.add(index)
        walk = self._specializer.walk(index, arguments, self._layout)
        subgraph, result = walk.graph.subgraph, Survey()
        guessed = set(subgraph.inputs if is_guess else ())
        costs: dict[int, int] = {}
        while not walk.is_done:
            at = walk.graph.live[walk.position]
            operator = subgraph.operators[at]
            is_exact = guessed.isdisjoint(operator.inputs)
            cost = self._step(walk, at, result, is_exact)
            costs[at] = cost or 0
            if cost is None:
                self._visit_callees(walk, operator, is_exact)
            if cost is None or not is_exact:
                guessed.update(operator.outputs)
        for at, operator in enumerate(subgraph.operators):
            shapes = (None if n in guessed or at not in costs else walk.tensors[n].shape for n in operator.outputs)
            result.operators.append(OperatorSummary(tuple(shapes), costs.get(at, 0)))
        result.output_shapes = [(subgraph if n in guessed else walk).tensors[n].shape for n in subgraph.outputs]
        return result

    def _step(self, walk: Walk, at: int, result: Survey, is_exact: bool) -> int | None:
        """Take one operator. Returns its multiply-adds, or None if its output shapes stay unknown."""
        index, name = walk.graph.index, walk.graph.subgraph.operators[at].name
        try:
            node = walk.step()
        except Unresolved as unresolved:
            inputs = set() if unresolved.needed is None else walk.deciding_inputs(unresolved.needed)
            result.by_value |= inputs
            is_certain = is_exact or (unresolved.needed is None and not callees(unresolved.node.operator))
            is_settled = bool(inputs) or not (self._backend and is_certain) or grows_compiled(unresolved, self._backend)
            if not (is_settled or compiled_pause(walk, [], unresolved)):
                result.fallbacks[index, at] = reason_for(unresolved.node, unresolved.reason)
        except UnsupportedError as error:
            problem = Fault.of(error).problem
            place = f"{at} of subgraph {index}" if index else str(at)
            self.refusals[name, problem if name in ops.definitions() else _why_missing(name)].append(place)
        except ModelError as error:
            if is_exact and not self.contradiction:
                self.contradiction = f"subgraph {index}, {error}" if index else str(error)
        else:
            if node and self._backend and (is_exact or never_compiles(node)) and (reason := obstacle(node)):
                result.fallbacks[index, at] = reason_for(node, reason)
            return multiply_adds(node) if node else 0
        return None

    def _visit_callees(self, walk: Walk, operator: Operator, is_exact: bool) -> None:
        passed = [walk.tensors[number] for number in operator.inputs[operator.name in BRANCHES :]]
        for index in callees(operator):
            if index not in self._visited:
                callee = self._specializer.model.subgraphs[index]
                inputs = [callee.tensors[number] for number in callee.inputs]
                as_declared = [tensor.shape for tensor in inputs] == [tensor.shape for tensor in passed]
                self.visit(index, inputs, is_guess=not (is_exact and as_declared))
