"""Who reads and writes each tensor, and operators that are written again with the file's own shapes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnkiln.graph import OMITTED, DType, Operator, Quantization, Subgraph, Tensor
from nnkiln.transform.litert.versions import version_of
from nnkiln.transform.liveness import has_effect
from nnkiln.transform.rewriting import Site
from nnkiln.transform.values import Value, ValueBuilder


class Links:
    """Operators and tensors go by their indices."""

    def __init__(self, graph: Subgraph) -> None:
        self.graph = graph
        self.producer = {n: index for index, op in enumerate(graph.operators) for n in op.outputs}
        self.readers: list[list[int]] = [[] for _ in graph.tensors]
        for index, op in enumerate(graph.operators):
            for number in set(op.inputs) - {OMITTED}:
                self.readers[number].append(index)

    def floats(self, numbers: Sequence[int]) -> list[int]:
        return [n for n in numbers if n != OMITTED and self.graph.tensors[n].dtype is DType.FLOAT32]

    def activations(self, numbers: Sequence[int]) -> list[int]:
        return [n for n in self.floats(numbers) if self.graph.tensors[n].data is None]

    def sole_reader(self, number: int) -> Operator | None:
        readers = self.readers[number]
        return self.graph.operators[readers[0]] if len(readers) == 1 and number not in self.graph.outputs else None


def joined(sets: Sequence[Sequence[int]]) -> list[list[int]]:
    """The unions of those that overlap, each in order, and in the order of their first mention."""
    unions: dict[int, set[int]] = {}
    for members in sets:
        union = max((unions[n] for n in members if n in unions), key=len, default=set())
        for number in members:
            if (other := unions.get(number, {number})) is not union:
                union |= other
                unions.update(dict.fromkeys(other, union))
    return [sorted(union) for union in {id(union): union for union in unions.values()}.values()]


def retyped(tensor: Tensor, dtype: DType, quantization: Quantization | None = None) -> Tensor:
    return replace(tensor, dtype=dtype, quantization=quantization, data=None, sparsity=None, calibration=None)


def added(builder: ValueBuilder, tensor: Tensor) -> Value:
    return Value(builder, builder.add(tensor))


def written(
    builder: ValueBuilder, like: Operator, inputs: Sequence[Value | None], outputs: Sequence[Tensor]
) -> list[Value]:
    """Unlike `emit`, this folds nothing, and keeps the sizes that the file leaves open."""
    results = [added(builder, tensor) for tensor in outputs]
    numbers = tuple(OMITTED if x is None else x.index for x in inputs)
    operator = replace(like, inputs=numbers, outputs=tuple(result.index for result in results))
    builder.record(replace(operator, version=max(like.version, version_of(operator, builder.tensors))))
    return results


def rewritten(
    site: Site[Any], inputs: Sequence[Value | None], outputs: Sequence[Tensor] | None = None, **options: Any
) -> list[Value]:
    like = replace(site.operator, options={**site.operator.options, **options})
    results = written(site.builder, like, inputs, outputs or site.outputs)
    if has_effect(site.operator, site.subgraphs[site.subgraph]):
        site.builder.pinned.add(site.builder.operators[-1])
    return results


def converted(x: Value, dtype: DType, quantization: Quantization | None = None) -> Value:
    """The same real numbers."""
    if (x.dtype, x.tensor.quantization) == (dtype, quantization):
        return x
    operator = Operator("QUANTIZE" if quantization else "DEQUANTIZE", (), ())
    return written(x.builder, operator, [x], [replace(retyped(x.tensor, dtype, quantization), is_variable=False)])[0]
