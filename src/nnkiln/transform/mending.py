"""Turns the oddly wired subgraphs that LiteRT runs, or that have but one reading, into well-formed ones.

Each step gives the subgraph back as it is unless it applies. What is still wrong afterwards is for the checks to name.
"""

import heapq
from collections import defaultdict
from dataclasses import replace

from nnkiln.graph.dtypes import DType
from nnkiln.graph.model import OMITTED, Operator, Subgraph


class Mending:
    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.notes: list[str] = []
        self.renamed: dict[int, int] = {}  # the tensor that holds the last value of each that was given several
        count, operators = len(subgraph.tensors), subgraph.operators
        read = {number for operator in operators for number in operator.inputs} - {OMITTED}
        self._written = [number for operator in operators for number in operator.outputs]
        if all(0 <= number < count for number in (*read, *self._written, *subgraph.inputs, *subgraph.outputs)):
            self._given = {n for n, t in enumerate(subgraph.tensors) if t.data is not None or t.is_variable}
            self._given |= {*subgraph.inputs, OMITTED}
            for step in (self._list_inputs_once, self._drop_idle_operands, self._cut, self._sort, self._write_once):
                step()

    def _list_inputs_once(self) -> None:
        if len(inputs := tuple(dict.fromkeys(self.subgraph.inputs))) < len(self.subgraph.inputs):
            self.subgraph = replace(self.subgraph, inputs=inputs)
            self.notes.append("an input is listed several times, and is taken once")

    def _drop_idle_operands(self) -> None:
        count, sources = len(self.subgraph.tensors), self._given.union(self._written)

        def mended(index: int, operator: Operator) -> Operator:
            if operator.name == "RESHAPE" and len(operator.inputs) == 2 and operator.inputs[1] not in sources:
                self.notes.append(f"the shape operand of RESHAPE (operator {index}) has no data, and is left out")
                operator = replace(operator, inputs=operator.inputs[:1])
            if "LSTM" not in operator.name and not all(0 <= number < count for number in operator.intermediates):
                self.notes.append(f"{operator.name} (operator {index}) lists intermediates that do not exist")
                operator = replace(operator, intermediates=())
            return operator

        operators = tuple(mended(*numbered) for numbered in enumerate(self.subgraph.operators))
        self.subgraph = replace(self.subgraph, operators=operators)

    def _cut(self) -> None:
        """Where an inner tensor was named as an input, what led to it has nothing to work on any more."""
        subgraph, runnable = self.subgraph, set(self._runnable())
        stranded = [operator for index, operator in enumerate(subgraph.operators) if index not in runnable]
        if set(subgraph.inputs).isdisjoint(number for operator in stranded for number in operator.outputs):
            return
        needed, kept = set(subgraph.outputs) - {*subgraph.inputs}, []
        for index, operator in reversed(list(enumerate(subgraph.operators))):
            has_effect = not operator.outputs or any(subgraph.tensors[n].is_variable for n in operator.outputs)
            if index in runnable or has_effect or not needed.isdisjoint(operator.outputs):
                kept.append(operator)
                needed.update(number for number in operator.inputs if number not in self._given)
        self.subgraph = replace(subgraph, operators=tuple(kept[::-1]))
        self.notes.append(f"{len(subgraph.operators) - len(kept)} operator(s) lie before its inputs, and are left out")

    def _sort(self) -> None:
        """As XNNPACK does. With state, or a tensor that is written twice, the order in the file may mean something."""
        subgraph, order = self.subgraph, self._runnable()
        written = [*subgraph.inputs, *(number for operator in subgraph.operators for number in operator.outputs)]
        has_state = any(tensor.is_variable or tensor.dtype is DType.RESOURCE for tensor in subgraph.tensors)
        has_state |= any(operator.called_subgraphs for operator in subgraph.operators)
        if (
            len(order) == len(subgraph.operators)
            and order != sorted(order)
            and len({*written}) == len(written)
            and not has_state
        ):
            self.subgraph = replace(subgraph, operators=tuple(subgraph.operators[index] for index in order))
            self.notes.append("its operators are out of order, and run once their inputs are ready")

    def _write_once(self) -> None:
        """Each further value of a tensor gets a new one."""
        subgraph, renamed = self.subgraph, self.renamed
        tensors, operators, filled = list(subgraph.tensors), [], set(subgraph.inputs)
        for operator in subgraph.operators:
            inputs, outputs = tuple(renamed.get(number, number) for number in operator.inputs), []
            for number in operator.outputs:
                if number in filled and not tensors[number].is_variable:
                    renamed[number] = len(tensors)
                    tensors.append(tensors[number])
                filled.add(number)
                outputs.append(renamed.get(number, number))
            operators.append(replace(operator, inputs=inputs, outputs=tuple(outputs)))
        ends = tuple(renamed.get(number, number) for number in subgraph.outputs)
        self.subgraph = replace(subgraph, tensors=tuple(tensors), operators=tuple(operators), outputs=ends)
        read = {number for operator in operators for number in operator.inputs}.union(ends)
        for number in renamed:
            is_ignored = number in subgraph.inputs and number not in read
            fate = "is an input, but is computed too; as in LiteRT, what it is given counts for nothing"
            self.notes.append(f"tensor {tensors[number].name!r} {fate if is_ignored else 'is written several times'}")

    def _runnable(self) -> list[int]:
        """The operators whose inputs all get a value, in the nearest order to the file's in which they can run."""
        operators, readers, order = self.subgraph.operators, defaultdict(list), []
        lacking = [set(operator.inputs) - self._given for operator in operators]
        for index, numbers in enumerate(lacking):
            for number in numbers:
                readers[number].append(index)
        ready = [index for index, numbers in enumerate(lacking) if not numbers]
        while ready:
            order.append(heapq.heappop(ready))
            for number in operators[order[-1]].outputs:
                for reader in readers.pop(number, ()):
                    lacking[reader].remove(number)
                    if not lacking[reader]:
                        heapq.heappush(ready, reader)
        return order
