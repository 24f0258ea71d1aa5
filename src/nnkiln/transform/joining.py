"""Makes one model of several whose outputs feed each other's inputs, so that they compile as one program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeAlias

import numpy as np

from nnkiln.graph import OMITTED, DType, Model, ModelError, Operator, Signature, Subgraph, Tensor, UnsupportedError
from nnkiln.graph.model import with_calls_moved

End: TypeAlias = tuple[int, int]  # a model's number, and the position of an input or an output of its main subgraph


def joined(models: Sequence[Model], inputs: Sequence[End], outputs: Sequence[End], links: Mapping[End, End]) -> Model:
    """`links` has the output that feeds each other input. The models' further subgraphs follow the one main one."""
    main, subgraphs, signatures, tables = _Main(), list[Subgraph](), list[Signature](), dict[tuple[int, int], int]()
    for number in _in_order(len(models), links):
        model, shift = models[number], len(subgraphs)
        if any(0 in operator.called_subgraphs for graph in model.subgraphs for operator in graph.operators):
            raise UnsupportedError(f"an operator of model {number} calls its main subgraph")
        first, *others = (
            replace(graph, operators=tuple(_apart(op, number, shift, tables) for op in graph.operators))
            for graph in model.subgraphs
        )
        main.add(number, first, links)
        subgraphs += others
        further = (signature for signature in model.signatures if 0 < signature.subgraph < len(model.subgraphs))
        signatures += (replace(s, key=f"{number}/{s.key}", subgraph=s.subgraph + shift) for s in further)
    ends = tuple(main.inputs[end] for end in inputs), tuple(main.outputs[end] for end in outputs)
    operators = sorted(main.operators, key=lambda operator: operator not in main.initializers)
    return Model((Subgraph(tuple(main.tensors), tuple(operators), *ends, "main"), *subgraphs), tuple(signatures))


def _in_order(count: int, links: Mapping[End, End]) -> list[int]:
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(count), ()))
    for (reader, _), (writer, _) in links.items():
        sorter.add(reader, writer)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        raise ModelError(f"its models feed each other in a circle: {' -> '.join(map(str, error.args[1]))}") from None


def _apart(operator: Operator, model: int, shift: int, tables: dict[tuple[int, int], int]) -> Operator:
    """Each model keeps its own variables and tables, whatever the others call theirs."""
    own: dict[str, Any] = {}
    if operator.name == "VAR_HANDLE":
        own["container"] = f"{model}/{operator.options.get('container', '')}"
    elif operator.name == "HASHTABLE":
        own["table_id"] = tables.setdefault((model, operator.options.get("table_id", 0)), len(tables))
    return with_calls_moved(replace(operator, options={**operator.options, **own}), shift)


class _Main:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.operators: list[Operator] = []
        self.initializers: set[Operator] = set()  # each CALL_ONCE that starts its model must start the whole
        self.inputs: dict[End, int] = {}
        self.outputs: dict[End, int] = {}
        self._names: set[str] = set()

    def add(self, model: int, graph: Subgraph, links: Mapping[End, End]) -> None:
        numbers = dict(enumerate(range(len(self.tensors), len(self.tensors) + len(graph.tensors)))) | {OMITTED: OMITTED}
        fed = {number for position, number in enumerate(graph.inputs) if (model, position) in links}
        self.tensors += (replace(t, name=f"{model}/{t.name}") if t.name in self._names else t for t in graph.tensors)
        self._names.update(tensor.name for number, tensor in enumerate(graph.tensors) if number not in fed)
        for position, number in enumerate(graph.inputs):
            if source := links.get((model, position)):
                joint = f"output {source[1]} of model {source[0]} feeds input {position} of model {model}"
                numbers[number] = self._fed(self.outputs[source], numbers[number], joint)
            self.inputs[model, position] = numbers[number]
        for index, operator in enumerate(graph.operators):
            wiring = (operator.inputs, operator.outputs, operator.intermediates)
            inputs, outputs, intermediates = (tuple(numbers[number] for number in each) for each in wiring)
            self.operators.append(replace(operator, inputs=inputs, outputs=outputs, intermediates=intermediates))
            if operator.name == "CALL_ONCE" and (not index or self.operators[-2] in self.initializers):
                self.initializers.add(self.operators[-1])
        self.outputs |= {(model, position): numbers[number] for position, number in enumerate(graph.outputs)}

    def _fed(self, source: int, target: int, joint: str) -> int:
        """The tensor to read in place of `target`. As in onert, codes of the same type pass whatever their scales."""
        given, wanted = self.tensors[source], self.tensors[target]
        is_open = any(-1 in (tensor.shape_signature or ()) for tensor in (given, wanted))
        keeps_shape = given.shape == wanted.shape or (is_open and given.rank == wanted.rank)
        if not keeps_shape and given.size != wanted.size:
            raise ModelError(f"{joint}, but {given} and {wanted} differ in size")
        if wanted.is_variable:
            raise UnsupportedError(f"{joint}, but {wanted} is a variable")
        steps: list[tuple[str, list[int], Tensor]] = []
        if given.dtype is not wanted.dtype:
            if not all(t.dtype is DType.FLOAT32 or (t.dtype.is_integer and t.scale) for t in (given, wanted)):
                raise ModelError(f"{joint}, but {given} cannot become {wanted}: each must be float32 or have a scale")
            if given.dtype.is_integer:
                steps.append(("DEQUANTIZE", [], Tensor(f"{given.name}/real", DType.FLOAT32, given.shape)))
            if wanted.dtype.is_integer:
                like = Tensor(f"{given.name}/quantized", wanted.dtype, given.shape, wanted.quantization)
                steps.append(("QUANTIZE", [], like))
        if not keeps_shape:
            sizes = wanted.shape_signature if (wanted.shape_signature or ()).count(-1) == 1 else wanted.shape
            shape = Tensor(f"{wanted.name}/shape", DType.INT32, ()).with_value(np.array(sizes, np.int32))
            steps.append(("RESHAPE", [self._new(shape)], wanted))
        elif not steps and given.dtype.is_integer and given.quantization != wanted.quantization:
            measure = self._new(Tensor(f"{wanted.name}/shape", DType.INT32, (given.rank,)))
            self.operators.append(Operator("SHAPE", (source,), (measure,), {"out_type": DType.INT32}))
            steps.append(("RESHAPE", [measure], wanted))
        for at, (name, others, like) in enumerate(steps, 1):
            result = target if at == len(steps) else self._new(like)
            self.operators.append(Operator(name, (source, *others), (result,)))
            source = result
        return source

    def _new(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1
