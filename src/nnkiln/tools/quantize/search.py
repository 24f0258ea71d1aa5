"""Gives the most sensitive operators more bits, until the outputs are within an error."""

from nnkiln.graph import DType, InputError
from nnkiln.graph.model import reachable_from
from nnkiln.tools.quantize.errors import worst
from nnkiln.tools.quantize.samples import spread
from nnkiln.tools.quantize.session import Session
from nnkiln.transform.quantizing.kinds import Precision
from nnkiln.transform.quantizing.plans import Place, Raised

_MOST_TRIED = 64  # samples of the calibration
_BETWEEN: dict[Precision, Precision] = {"int8": "int16x8", "int4": "int8 weights"}  # a scheme, and floats
_LEAST_LEFT = 1 / 256  # of an operator's noise, after a step


def raised_for(session: Session, max_error: float) -> Raised:
    """The shortest start of the ladder that will do, as far as bisection finds it. Each trial is compiled and run."""
    ladder = list[tuple[Place, Precision]]()
    errors = dict[int, float]()

    def will_do(steps: int) -> bool:
        session.tell("raising layers", len(errors), len(ladder) and len(ladder).bit_length() + 2)
        code = session.compiled(session.quantizer.quantized(dict(ladder[:steps])))
        parts = (
            (each, part) for each in session.samples for part in (each.held_back, spread(each.calibration, _MOST_TRIED))
        )
        errors[steps] = max(worst(session.distances(code, *part)) for part in parts)
        return errors[steps] <= max_error

    if will_do(0):
        return {}
    ladder += _ladder(session)
    too_few, enough = 0, len(ladder)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if will_do(middle) else (middle, enough)
    if not (errors[enough] <= max_error if enough in errors else will_do(enough)):
        ends = session.quantizer.ends
        cause = f", as its inputs and outputs are {ends}" * (ends is not DType.FLOAT32)
        raise InputError(
            f"the error cannot reach {max_error:.3g}: with every layer in float it is {errors[enough]:.3g}{cause}"
        )
    return dict(ladder[:enough])


def _ladder(session: Session) -> list[tuple[Place, Precision]]:
    """Every step that takes noise away, the greatest first."""
    quantizer, steps = session.quantizer, list[tuple[float, Place, Precision]]()
    first = quantizer.plans({})
    for place, cost in session.costs.items():
        between = _BETWEEN.get(first[place[0]].precisions[place[1]])
        left = min(max(quantizer.share_of_weights(place), _LEAST_LEFT), 0.5) if between else 1
        steps += [(cost**2 * (1 - left), place, between)] if between else []
        steps.append((cost**2 * left, place, "float32"))
    ladder = [(place, precision) for _, place, precision in sorted(steps, key=lambda step: -step[0])]
    plans = quantizer.plans(dict(ladder))
    reached = sorted(
        {number for each in session.samples for number in reachable_from(quantizer.model, each.engine.index)}
    )
    unmeasured = ((n, index) for n in reached for index, bits in enumerate(plans[n].precisions) if bits != "float32")
    return [*ladder, *((place, "float32") for place in unmeasured)]
