"""What `stages` makes and a run goes through: compiled regions, and nodes for the reference between them."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nnkiln.backends.interface import Executable
from nnkiln.graph import Tensor
from nnkiln.graph.formulas import Formulas
from nnkiln.graph.frozen import frozen
from nnkiln.ops import Node, definition_of
from nnkiln.ops.effort import working_bytes
from nnkiln.transform.specialize import Call, Walk

if TYPE_CHECKING:
    from nnkiln.transform.pauses import Pause


@frozen(eq=False)
class Region:
    """Operators compiled as one call, whose arguments are these inputs, outputs and states, in order."""

    executable: Executable
    inputs: Mapping[int, Tensor]
    outputs: Mapping[int, Tensor]
    states: Mapping[Hashable, Tensor]
    updates: Mapping[int, int]  # by position, the outputs that must start as an input
    calls_subgraphs: bool
    saved_as: str  # in the disk cache
    conditions: Formulas  # on the run-time sizes


@frozen(eq=False)
class Stage:
    steps: Sequence[Region | Node]
    releases: Sequence[Sequence[int]]  # for each step, the tensors that nothing reads afterwards
    walk: Walk  # as it stands at the end of the stage
    unresolved: Node | None  # why another stage must follow: the last step, unless there is a pause
    pause: "Pause | None" = None
    grows: bool = False  # the last step is a loop whose sizes change, and whose rounds are compiled
    source: tuple[Any, tuple[int, ...]] = None, ()  # its plan, and the numbers that it has put in for the symbols

    @cached_property
    def transient_bytes(self) -> tuple[int, str]:
        """The most that a run of the stage holds at once beside its inputs, arenas and state; and when."""
        held: dict[int, int] = {}
        total, peak = 0, (0, "")
        for step, releases in zip(self.steps, self.releases, strict=True):
            if step is self.unresolved:
                break
            if isinstance(step, Node):
                outputs = dict(zip(step.operator.outputs, step.outputs, strict=True))
                own = _working_bytes(step)
                peak = max(peak, (total + own, f"tensors while {step} runs on the reference"))
            else:
                outputs = dict(step.outputs)
                peak = max(peak, (total + sum(tensor.nbytes for tensor in outputs.values()), "results"))
            for number, tensor in outputs.items():
                total += tensor.nbytes - held.get(number, 0)
                held[number] = tensor.nbytes
            total -= sum(held.pop(number, 0) for number in releases)
        return peak

    @property
    def given_by_reference(self) -> list[int]:
        """The tensors whose shapes the last step decides."""
        node = self.unresolved
        return (
            [n for n, t in zip(node.operator.outputs, node.outputs, strict=True) if not t.is_variable] if node else []
        )

    @property
    def whole(self) -> Region | None:
        """The stage's one region, if that takes and gives just what the subgraph does, in the same order."""
        subgraph = self.walk.graph.subgraph
        ends = subgraph.inputs, subgraph.outputs
        match self.steps:
            case [Region() as region] if not self.pause and (tuple(region.inputs), tuple(region.outputs)) == ends:
                return region
        return None


def _working_bytes(node: Node) -> int:
    if isinstance(node, Call):  # its callees answer for their own
        return sum(tensor.nbytes for tensor in node.outputs)
    return working_bytes(node, definition_of(node.name))
