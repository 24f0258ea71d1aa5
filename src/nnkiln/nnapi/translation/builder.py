"""A builder that remembers which NNAPI operation each operator is there for, so that errors can name it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnkiln.graph import Operator, Subgraph
from nnkiln.nnapi.operands import Operation
from nnkiln.transform.values import Value, ValueBuilder


@dataclass(frozen=True)
class Source:
    """What an operator of the graph is there for."""

    operation: Operation | None
    problem: str = ""  # what it means when the operator fails


class Builder(ValueBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.source = Source(None)  # of the operators that are emitted next
        self._sources: dict[Operator, Source] = {}

    def record(self, operator: Operator) -> None:
        super().record(operator)
        self._sources[operator] = self.source

    def guarded(self, indices: Value, condition: Value, table: Value, problem: str) -> Value:
        """The rows of `table` at `indices`. No builtin asserts, so a bad index fails the run unless `condition`."""
        checked, outer = indices.where(condition, -1), self.source
        self.source = replace(outer, problem=problem)
        rows, self.source = table.take(checked), outer
        return rows

    def traced(self, outputs: Sequence[Value]) -> tuple[Subgraph, list[Source]]:
        """The pruned subgraph, and the source of each of its operators."""
        return self.pruned(outputs), [self._sources[operator] for operator in self.needed(outputs)]
