"""Saves a model for its format's own runtime: rewrites what that lacks, and then writes it."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nnkiln import ops
from nnkiln.formats import saving
from nnkiln.formats.schemas.dialects import Format, dialect
from nnkiln.graph import CUSTOM_PREFIX, InputError, Model, Operator, Subgraph, validate
from nnkiln.graph.frozen import frozen
from nnkiln.graph.model import has_mx_tensors, require_whole
from nnkiln.transform.litert.gaps import exceeded_rank, lacking_type
from nnkiln.transform.litert.table import Target, TargetName
from nnkiln.transform.litert.versions import has_unknown_version, version_of
from nnkiln.transform.microscaling import with_floats_for_mx
from nnkiln.transform.rewriting import rewrite

__all__ = ["Conversion", "ConversionWarning", "convert", "from_nnapi", "save"]

_CUSTOM_IN_LITERT = {"AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess"}


class ConversionWarning(UserWarning):
    """A saved model has something that stock LiteRT cannot run, such as a custom operator."""


@frozen
class Conversion:
    model: Model
    rewritten: Mapping[str, int]  # how many operators of each name were replaced
    lacking: tuple[str, ...]  # what is left that stock LiteRT lacks

    @property
    def problem(self) -> str:
        return f"stock LiteRT cannot run this model: it lacks {', '.join(self.lacking)}" if self.lacking else ""


def convert(model: Model, format: Format = "tflite") -> Conversion:
    """`model` as a file of that format should hold it."""
    if not isinstance(model, Model):
        origins = "nnkiln.load gives one, and so does an NNAPI model's to_graph()"
        raise InputError(f"only a Model can be saved, not {model!r:.60}; {origins}")
    require_whole(model)
    validate(model)
    if format == "tflite" and has_mx_tensors(model):
        model = with_floats_for_mx(model)
    model, replaced, reasons = _rewritten(model, format)
    if replaced or (format == "tflite" and has_unknown_version(model)):
        model = _completed(model)
    stuck = (f"a form of {name} that cannot be rewritten ({reason})" for name, reason in reasons.items())
    lacking = {*_lacking(model), *stuck} if format == "tflite" else ()
    return Conversion(model, replaced, tuple(sorted(lacking)))


def _rewritten(model: Model, name: TargetName) -> tuple[Model, Counter[str], Mapping[str, str]]:
    from nnkiln.transform.litert.rules import replacement  # not for an NNAPI client that only runs its model

    enums = dialect("circle" if name == "circle" else "tflite").schema.enums
    target = Target(name, enums["BuiltinOperator"].codes, enums["TensorType"].codes)
    return *rewrite(model, replacement, target, repeats=name != "nnapi"), target.stuck


def _completed(model: Model) -> Model:
    """With each operator at the version that it needs, and with its options stated: onert crashes without them."""
    circle = dialect("circle")

    def completed(operator: Operator, subgraph: Subgraph) -> Operator:
        options = operator.options
        if not options and operator.name in circle.options and operator.name in ops.definitions():
            fields = circle.schema.fields(circle.options[operator.name][1])
            options = {key: value for key, value in ops.definition_of(operator.name).defaults.items() if key in fields}
        return replace(operator, options=options, version=max(operator.version, version_of(operator, subgraph.tensors)))

    subgraphs = (replace(s, operators=tuple(completed(op, s) for op in s.operators)) for s in model.subgraphs)
    return replace(model, subgraphs=tuple(subgraphs))


def _lacking(model: Model) -> Iterator[str]:
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            name = operator.name.removeprefix(CUSTOM_PREFIX)
            if name != operator.name and name not in _CUSTOM_IN_LITERT:
                yield f"the custom operator {name!r}"
            elif dtype := lacking_type(operator, subgraph.tensors):
                yield f"{name} on {dtype}"
            elif most := exceeded_rank(operator, subgraph.tensors):
                yield f"{name} on more than {most} axes"


def from_nnapi(graph: Model) -> Model:
    """A translated NNAPI model as it is handed out: with versions, and clear of LiteRT's known faults."""
    return _completed(_rewritten(graph, "nnapi")[0])


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` as .tflite, .circle, .nnpackage (a folder) or .zip (a zipped nnpackage), by the path's suffix.

    What the format or its runtime lacks is rewritten into operators that they have. A `ConversionWarning` names what
    remains in a .tflite. A file already at `path` is replaced only once the new one is whole.
    """
    conversion = convert(model, saving.format_of(path))
    saving.save(conversion.model, path)
    if conversion.problem:
        warnings.warn(f"{os.fspath(path)!r}: {conversion.problem}", ConversionWarning, stacklevel=2)
