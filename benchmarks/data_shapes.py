"""Times what keeps changing its shapes, and a key-value cache, against LiteRT: whole calls from Python, taking turns.

    python benchmarks/data_shapes.py

It prints Markdown, and builds its own models. One program drives both `Interpreter` classes; `Network.run` stands
beside them. The exit status is 1 if a result is not LiteRT's.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter as LiteRT
from stacks import stack

import nnkiln
from nnkiln.formats import serialize
from nnkiln.graph import Array, DType, Model, Subgraph, Tensor
from nnkiln.litert import Interpreter
from nnkiln.ops.builder import GraphBuilder
from nnkiln.tools.bench.litert_peer import litert_title
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.timing import interleave

Run = Callable[..., list[Array]]
BOXES, STEPS, UNITS = 2000, 50, 64
CACHE = 1, 8, 2048, 64  # heads, positions and features
FLAG, INTEGER = Tensor("", DType.BOOL, ()), Tensor("", DType.INT32, ())


@dataclass(frozen=True)
class Case:
    name: str
    model: Model
    frames: Sequence[Sequence[Array]]
    resizes: bool = False
    caches: int = 0  # the first inputs, which the first outputs update


def floats(*shape: int) -> Tensor:
    """A size of −1 is open."""
    return Tensor("", DType.FLOAT32, tuple(map(abs, shape)), shape_signature=shape)


def graph(inputs: Sequence[Tensor], build: Callable[..., Sequence[int]]) -> Subgraph:
    b = GraphBuilder()
    numbers = [b.input(replace(tensor, name=f"input_{at}")) for at, tensor in enumerate(inputs)]
    return b.finish(*build(b, partial(b.constant, dtype=DType.INT32), *numbers))


def looped(b: GraphBuilder, carried: Sequence[int]) -> list[int]:
    like = [b.tensors[number] for number in carried]
    return b.apply_many("WHILE", carried, like, cond_subgraph_index=1, body_subgraph_index=2)


def counting_to(count: int, carried: Sequence[Tensor]) -> Subgraph:
    return graph(carried, lambda b, ints, i, *_: [b.apply("LESS", i, ints(count), like=FLAG)])


def detector() -> Model:
    def build(b: GraphBuilder, ints: Any, boxes: int, scores: int) -> list[int]:
        half = b.constant(0.5, DType.FLOAT32)
        places = b.apply("WHERE", b.apply("GREATER", scores, half, like=FLAG), like=Tensor("", DType.INT64, (1, 1)))
        boxes, scores = (b.apply("GATHER_ND", x, places) for x in (boxes, scores))
        chosen, count = b.apply_many("NON_MAX_SUPPRESSION_V4", [boxes, scores, ints(100), half, half], [INTEGER] * 2)
        chosen = b.apply("SLICE", chosen, ints([0]), b.apply("RESHAPE", count, ints([1])))
        return [b.apply("GATHER", x, chosen) for x in (boxes, scores)]

    return Model((graph([floats(BOXES, 4), floats(BOXES)], build),))


def scenes(random: np.random.Generator, counts: Sequence[int]) -> list[list[Array]]:
    corners = random.random((BOXES, 2), np.float32)
    boxes = np.hstack([corners, corners + 0.05 + 0.2 * random.random((BOXES, 2), np.float32)])
    passing = (random.permutation(BOXES) < count for count in random.permutation(counts))
    return [[boxes, (random.uniform(0.01, 0.49, BOXES) + 0.5 * passes).astype(np.float32)] for passes in passing]


def appending(rows: int) -> Model:
    def body(b: GraphBuilder, ints: Any, i: int, so_far: int, row: int) -> list[int]:
        row = b.apply("TANH", b.apply("ADD", row, b.constant(0.5, DType.FLOAT32)))
        return [b.apply("ADD", i, ints(1)), b.apply("CONCATENATION", so_far, row, axis=0), row]

    carried = [INTEGER, floats(-1, UNITS), floats(1, UNITS)]
    main = graph(carried[2:], lambda b, ints, row: looped(b, [ints(0), row, row])[1:2])
    return Model((main, counting_to(rows, carried), graph(carried, body)))


def keras_lstm(random: np.random.Generator) -> Model:
    """As the converter spells it where it folds nothing: with carried constants, and slices' vectors from FILL."""

    def body(b: GraphBuilder, ints: Any, i: int, items: int, h: int, c: int, xs: int, *constants: int) -> list[int]:
        def dense(x: int) -> int:
            weights = b.constant(random.uniform(-0.2, 0.2, (4 * UNITS, UNITS)), DType.FLOAT32)
            return b.apply("FULLY_CONNECTED", x, weights, None)

        def vector(first: int, rest: int) -> int:
            return b.apply("CONCATENATION", b.apply("RESHAPE", first, ints([1])), b.apply("FILL", rank, rest), axis=0)

        zero, one, to_end, rank = constants
        gates = b.apply("ADD", dense(b.apply("GATHER", xs, i)), dense(h))
        enter, forget, new, leave = b.apply_many("SPLIT", [ints(1), gates], [floats(1, UNITS)] * 4, num_splits=4)
        enter, forget, leave = (b.apply("LOGISTIC", gate) for gate in (enter, forget, leave))
        c = b.apply("ADD", b.apply("MUL", forget, c), b.apply("MUL", enter, b.apply("TANH", new)))
        h, after = b.apply("MUL", leave, b.apply("TANH", c)), b.apply("ADD", i, one)
        head = b.apply("SLICE", items, vector(zero, zero), vector(i, to_end))
        tail = b.apply("SLICE", items, vector(after, zero), vector(to_end, to_end))
        items = b.apply("CONCATENATION", head, b.apply("EXPAND_DIMS", h, ints(0)), tail, axis=0)
        return [after, items, h, c, xs, *constants]

    def main(b: GraphBuilder, ints: Any, xs: int) -> list[int]:
        items, state = (b.constant(np.zeros(tensor.shape), DType.FLOAT32) for tensor in carried[1:3])
        return looped(b, [ints(0), items, state, state, xs, ints(0), ints(1), ints(-1), ints([2])])[1:2]

    sequence, state = floats(STEPS, 1, UNITS), floats(1, UNITS)
    carried = [INTEGER, sequence, state, state, sequence, INTEGER, INTEGER, INTEGER, INTEGER.with_shape((1,))]
    return Model((graph([sequence], main), counting_to(STEPS, carried), graph(carried, body)))


def cached(attends: bool) -> Model:
    def build(b: GraphBuilder, ints: Any, keys: int, values: int, new: int, at: int) -> list[int]:
        keys, values = (b.apply("DYNAMIC_UPDATE_SLICE", cache, new, at) for cache in (keys, values))
        if not attends:
            return [keys, values]
        scores = b.apply("SOFTMAX", b.apply("BATCH_MATMUL", new, keys, adj_y=True), beta=0.125)
        return [keys, values, b.apply("BATCH_MATMUL", scores, values)]

    return Model((graph([floats(*CACHE)] * 2 + [floats(*CACHE[:2], 1, CACHE[3]), INTEGER.with_shape((4,))], build),))


def cases() -> Iterator[Case]:
    random = np.random.default_rng(0)

    def noise(*shape: int) -> Array:
        return random.uniform(-1, 1, shape).astype(np.float32)

    for name, counts in (("0 to 2,000", range(0, 2001, 10)), ("0 to 50", range(51)), ("none", [0] * 8)):
        yield Case(f"filter and suppress 2,000 boxes, {name} passing", detector(), scenes(random, counts))
    yield Case("a WHILE that appends 100 rows", appending(100), [[noise(1, UNITS)]])
    for side, channels, blocks in ((8, 8, 1), (32, 32, 4)):
        frames = [[noise(1, size, size, channels)] for size in (side, side * 3 // 2)]
        name = f"two sizes in turn, {3 * blocks} layers at {side} and {side * 3 // 2} pixels"
        yield Case(name, stack("float", side, channels, blocks), frames, resizes=True)
    yield Case(f"Keras's LSTM loop, {STEPS} steps", keras_lstm(random), [[noise(STEPS, 1, UNITS)]])
    caches = [noise(*CACHE), noise(*CACHE)]
    steps = [[*caches, noise(*CACHE[:2], 1, CACHE[3]), np.int32([0, 0, at, 0])] for at in (5, 700, 2047)]
    yield Case("update an 8 MB key-value cache", cached(attends=False), steps, caches=2)
    yield Case("the same, and attend to it", cached(attends=True), steps, caches=2)


def interpreted(kind: Any, case: Case) -> Run:
    """A cache stays in the interpreter, and is copied once, from its output to its input."""
    interpreter = kind(model_content=serialize(case.model), num_threads=1)
    interpreter.allocate_tensors()
    given, made = case.model.subgraphs[0].inputs, case.model.subgraphs[0].outputs
    for index, cache in zip(given, case.frames[0][: case.caches], strict=False):
        interpreter.set_tensor(index, cache)
    views = [(interpreter.tensor(given[at]), interpreter.tensor(made[at])) for at in range(case.caches)]
    given, made, resizes = list(enumerate(given))[case.caches :], made[case.caches :], case.resizes

    def run(*inputs: Array) -> list[Array]:
        if resizes:
            for at, index in given:
                interpreter.resize_tensor_input(index, inputs[at].shape)
            interpreter.allocate_tensors()
        for at, index in given:
            interpreter.set_tensor(index, inputs[at])
        interpreter.invoke()
        for old, new in views:
            old()[...] = new()
        return [interpreter.get_tensor(index) for index in made]

    return run


def compiled(case: Case) -> Run:
    net, count = nnkiln.compile(case.model, threads=1, strict=True), case.caches
    if not count:
        return net.run
    out = [cache.copy() for cache in case.frames[0][:count]]
    out += [np.empty(info.shape, info.dtype) for info in net.outputs[count:]]
    return lambda *inputs: net.run(*out[:count], *inputs[count:], out=out)[count:]


def agree(runs: Sequence[Run], frame: Sequence[Array]) -> bool:
    expected, *others = (run(*frame) for run in runs)
    pairs = [pair for outputs in others for pair in zip(outputs, expected, strict=True)]
    return all(a.shape == b.shape and np.allclose(a, b, 0, 1e-4 * np.abs(b).max(initial=0)) for a, b in pairs)


def play(run: Run, frames: Sequence[Sequence[Array]]) -> None:
    for frame in frames:
        run(*frame)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each runtime on each row")
    parser.add_argument("--only", default="", help="the rows whose names have this text")
    arguments, status = parser.parse_args(), 0
    print(f"{cpu_name()}, one thread, {litert_title()}. Times are µs of CPU time a call.\n")
    print("| | LiteRT | `Interpreter` | `Network.run` | speed-up of `Interpreter` | of `Network.run` |")
    print("|---|--:|--:|--:|--:|--:|")
    for case in (case for case in cases() if arguments.only in case.name):
        runs = {
            "LiteRT": interpreted(LiteRT, case),
            "Interpreter": interpreted(Interpreter, case),
            "run": compiled(case),
        }
        if not all(agree(list(runs.values()), frame) for frame in [*case.frames] * 2):
            print(f"{case.name}: the results differ from LiteRT's", file=sys.stderr)
            status = 1
            continue
        calls = {name: partial(play, run, case.frames) for name, run in runs.items()}
        theirs, *ours = interleave(calls, arguments.seconds, clock=time.process_time).values()
        times = (f"{1e6 * timing.seconds.median / len(case.frames):,.1f}" for timing in (theirs, *ours))
        ratios = (f"{timing.speedup_over(theirs).median:,.2f}×" for timing in ours)
        print(f"| {' | '.join([case.name, *times, *ratios])} |", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
