"""WHILE, from two Python functions over values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from nnkiln.graph import Tensor
from nnkiln.transform.rewriting import Site
from nnkiln.transform.values import Value, ValueBuilder, with_sizes

_Key = TypeVar("_Key")
Scope: TypeAlias = Mapping[_Key, Value]


def loop(
    site: Site[Any],
    start: Scope[_Key],
    goes_on: Callable[[Scope[_Key]], Value],
    step: Callable[[Scope[_Key]], Scope[_Key]],
) -> Scope[_Key]:
    """`values = start; while goes_on(values): values |= step(values)`. No step may change a shape.

    The functions see only what `start` holds. Constants that no step changes are not carried round the loop.
    """

    def enter(name: str, carried: Sequence[_Key]) -> tuple[ValueBuilder, dict[_Key, Value]]:
        builder = ValueBuilder(f"{site.name.rpartition(':')[2].lower()}_{len(site.subgraphs)}_{name}")
        inputs = {key: builder.input(replace(start[key].tensor, data=None, sparsity=None)) for key in carried}
        constants = {key: builder.add(value.tensor) for key, value in start.items() if key not in carried}
        return builder, {key: Value(builder, number) for key, number in (inputs | constants).items()}

    changing = step(enter("trial", list(start))[1]).keys()
    carried = [key for key, value in start.items() if key in changing or value.tensor.data is None]
    test, values = enter("test", carried)
    body, before = enter("body", carried)
    after = before | dict(step(before))
    for key in changing:
        body.tensors[after[key].index] = _shaped_as(after[key], start[key])
    options: dict[str, Any] = {
        "cond_subgraph_index": len(site.subgraphs),
        "body_subgraph_index": len(site.subgraphs) + 1,
    }
    site.subgraphs.extend([test.pruned([goes_on(values)]), body.pruned([after[key] for key in carried])])
    inputs = [start[key] for key in carried]
    results = site.builder.emit("WHILE", inputs, [value.tensor for value in inputs], **options)
    for result, first in zip(results, inputs, strict=True):
        site.builder.tensors[result.index] = _shaped_as(result, first)
    return dict(zip(carried, results, strict=True))


def _shaped_as(value: Value, other: Value) -> Tensor:
    return with_sizes(value.tensor.with_shape(other.tensor.shape), other.sizes)
