"""What a quantisation gained and lost, as plain data and as the tables that the terminal and the page show."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from nnkiln.formats import serialize
from nnkiln.formats.converting import convert
from nnkiln.graph import Error, Model
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.tools.bench.samples import sample_inputs
from nnkiln.tools.bench.timing import interleave
from nnkiln.tools.quantize.session import Session, fitted
from nnkiln.tools.report.units import amount, duration
from nnkiln.transform.quantizing.plans import Raised

_TIMED_SECONDS, _TIMED_ROUNDS = 0.15, 5
_MOST_SHOWN = 10

Table = tuple[list[str], list[list[str]]]  # headings, of which those over numbers end in ">", and rows


@dataclass(frozen=True)
class Output:
    name: str
    error: float
    same_best: float | None


@dataclass(frozen=True)
class Layer:
    subgraph: int
    operator: str
    tensor: str  # its first output
    precision: str
    reason: str  # why that is not the scheme
    error: float | None  # of the outputs, with this layer alone quantised, before any is raised


@dataclass(frozen=True)
class Report:
    scheme: str
    calibration_samples: int
    held_back_samples: int
    bytes_before: int
    bytes_after: int
    seconds_before: float | None
    seconds_after: float | None
    error: float | None
    outputs: list[Output]
    layers: list[Layer]  # the costliest first
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> Table:
        shrunk = f"{self.bytes_before / self.bytes_after:.2f}×"
        rows = [["size", amount(self.bytes_before, "B"), amount(self.bytes_after, "B"), shrunk]]
        if (before := self.seconds_before) and (after := self.seconds_after):
            rows.append(["a run", duration(before), duration(after), f"{before / after:.2f}×"])
        rows += [] if self.error is None else [["error", "0", percent(self.error), ""]]
        return ["", "float>", f"{self.scheme}>", "gain>"], rows

    def sections(self, most: int = _MOST_SHOWN) -> Iterator[tuple[str, Table]]:
        if self.outputs:
            rows = [[y.name, percent(y.error), percent(y.same_best)] for y in self.outputs]
            title = f"Error on {self.held_back_samples:,} held-back sample(s)"
            title += f", after calibration on {self.calibration_samples:,}"
            yield title, (["output", "error>", "same best>"], rows)
        if costly := [layer for layer in self.layers if layer.error][:most]:
            rows = [[layer.operator, percent(layer.error), layer.precision, layer.tensor] for layer in costly]
            yield (
                "Costliest layers: the error with only that one quantised",
                (["operator", "error>", "now", "output"], rows),
            )
        if kept := Counter((x.precision, x.reason, x.operator) for x in self.layers if x.reason):
            rows = [[name, f"{count:,}", precision, reason] for (precision, reason, name), count in kept.items()]
            yield f"Operators that are not in {self.scheme}", (["operator", "count>", "now", "why"], rows)


def percent(share: float | None) -> str:
    return "" if share is None else f"{float(f'{100 * share:.3g}'):g}%"


def layers_of(session: Session, raised: Raised, with_costs: bool) -> list[Layer]:
    layers, costs = [], session.costs if with_costs else {}
    for number, (study, plan) in enumerate(
        zip(session.quantizer.studies, session.quantizer.plans(raised), strict=True)
    ):
        for index, (op, precision) in enumerate(zip(study.graph.operators, plan.precisions, strict=True)):
            if precision != "float32" or index in plan.reasons:
                name, reason = (
                    study.graph.tensors[op.outputs[0]].name if op.outputs else "",
                    plan.reasons.get(index, ""),
                )
                layers.append(Layer(number, op.name, name, precision, reason, costs.get((number, index))))
    return sorted(layers, key=lambda layer: -(layer.error or 0))


def report_on(session: Session, result: Model, raised: Raised) -> Report:
    code, outputs = session.compiled(result), list[Output]()
    for samples in session.samples:
        distances = session.distances(code, samples, session.counted("measuring", samples.held_back))
        named = zip(samples.engine.outputs, distances, strict=True)
        outputs += [Output(tensor.name, distance.error, distance.same_best) for tensor, distance in named]
    notes = session.notes + ["the error is unknown, as there are no samples"] * (not outputs)
    sizes = _file_bytes(session.model), _file_bytes(result)
    notes += ["the result is no smaller: the model has few weights, or keeps them compactly"] * (sizes[1] >= sizes[0])
    return Report(
        session.quantizer.scheme,
        sum(len(samples.calibration) for samples in session.samples),
        sum(len(samples.held_back) for samples in session.samples),
        *sizes,
        *_seconds(session, code),
        max((output.error for output in outputs), default=None),
        outputs,
        layers_of(session, raised, with_costs=True),
        notes,
    )


def _file_bytes(model: Model) -> int:
    """In the format that holds it as it is."""
    try:
        return len(serialize(model, "tflite"))
    except Error:
        return len(serialize(convert(model, "circle").model, "circle"))


def _seconds(session: Session, code: SharedCode) -> tuple[float | None, float | None]:
    session.tell("timing", 0, 0)
    samples = session.samples[0] if session.samples else None
    before = samples.engine if samples else Engine(session.float_code)
    after = Engine(code, before.signature)
    arrays = samples[samples.held_back[0]] if samples else sample_inputs(before.inputs)
    runs = {"before": partial(before.run, arrays), "after": partial(after.run, fitted(arrays, after))}
    try:
        # Random inputs may keep a loop going for good.
        runs["before"](loop_timeout=None if samples else 1)
        timings = interleave(runs, _TIMED_SECONDS, _TIMED_ROUNDS)
    except Error:
        if samples:
            raise
        return None, None
    return timings["before"].seconds.median, timings["after"].seconds.median
