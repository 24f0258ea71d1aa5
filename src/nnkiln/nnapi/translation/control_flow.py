"""IF and WHILE. A referenced model is translated where it is used, with what is known there of its inputs."""

from collections.abc import Sequence

from nnkiln.nnapi.operands import Operand
from nnkiln.nnapi.translation.scope import Call, Scope, declared, translates
from nnkiln.transform.values import Sizes, Value, with_sizes


def _enter(call: Call, position: int, arguments: Sequence[Operand], changing: int = 0) -> Scope:
    """The scope of the model at `position`. The first `changing` arguments may be different each time it runs."""
    outer, model = call.scope, call.operation.inputs[position].model
    assert model is not None
    pairs = list(zip(model.inputs, arguments, strict=True))
    scope = Scope(model, outer.answers, outer.callees, outer, dict(pairs[changing:]))
    for at, (parameter, argument) in enumerate(pairs):
        if value := outer.value_of(argument):
            sizes = value.sizes
            scope.declare_input(parameter, (None,) * len(sizes) if at < changing and sizes else sizes)
        else:
            call.require(at >= changing, f"{argument}, which the loop changes, cannot be omitted")
    return scope


def _leave(scope: Scope, outputs: Sequence[Value]) -> int:
    """Returns the index of the scope's subgraph."""
    scope.callees.append(scope.builder.traced(outputs))
    return len(scope.callees)


def _common(a: Sizes, b: Sizes) -> Sizes:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def _settle(results: Sequence[Value], firsts: Sequence[Value], seconds: Sequence[Value]) -> None:
    """Each result is one of two values, so what those have in common is known of it."""
    for result, first, second in zip(results, firsts, seconds, strict=True):
        result.builder.tensors[result.index] = with_sizes(result.tensor, _common(first.sizes, second.sizes))


@translates("IF")
def _if(call: Call) -> list[Value]:
    arguments, outputs, indices = call.operation.inputs[3:], [], []
    for position in (1, 2):
        branch = _enter(call, position, arguments)
        outputs.append(branch.run())
        indices.append(_leave(branch, outputs[-1]))
    inputs = [call[0], *filter(None, map(call.scope.value_of, arguments))]
    like = list(map(declared, call.operation.outputs))
    results = call.builder.emit("IF", inputs, like, then_subgraph_index=indices[0], else_subgraph_index=indices[1])
    _settle(results, *outputs)
    return results


@translates("WHILE")
def _while(call: Call) -> list[Value]:
    """In the graph a body gives back all its inputs, so those that NNAPI's body only reads are passed through."""
    arguments, model = call.operation.inputs[2:], call.operation.inputs[1].model
    assert model is not None
    test, body = (_enter(call, position, arguments, changing=len(model.outputs)) for position in (0, 1))
    test_index, changed = _leave(test, test.run()), body.run()
    carried = changed + [Value(body.builder, number) for number in body.builder.inputs[len(changed) :]]
    inputs = list(filter(None, map(call.scope.value_of, arguments)))
    like, body_index = [value.tensor for value in inputs], _leave(body, carried)
    results = call.builder.emit("WHILE", inputs, like, cond_subgraph_index=test_index, body_subgraph_index=body_index)
    _settle(results, inputs, carried)
    return results[: len(call.operation.outputs)]
