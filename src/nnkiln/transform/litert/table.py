"""The table of rules that spell an operator in those that a format and its runtime have.

A rule must leave what LiteRT runs. If it refuses, the operator is written as it is where the format allows, and the
user is told.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import field
from typing import Literal, TypeAlias

from nnkiln import ops
from nnkiln.graph import CUSTOM_PREFIX, Fault, ModelError, Operator, UnsupportedError
from nnkiln.graph.frozen import frozen
from nnkiln.transform import rewriting
from nnkiln.transform.values import Value

TargetName: TypeAlias = Literal["tflite", "circle", "nnapi"]  # the last is for a graph fresh from NNAPI


@frozen
class Target:
    name: TargetName
    operators: Collection[str]  # that its schema has
    types: Collection[str]
    stuck: dict[str, str] = field(default_factory=dict)  # gets why a rule refused an operator that needed it, by name


Site: TypeAlias = rewriting.Site[Target]
Replacement: TypeAlias = rewriting.Replacement
Rule: TypeAlias = Callable[[Site], Replacement]

FILES: tuple[TargetName, ...] = ("tflite", "circle")
ANY = "*"  # in place of a name: the rule is tried on each builtin that no other has rewritten

_RULES: dict[tuple[TargetName, str], list[Rule]] = {}


def rewrites(*names: str, targets: Sequence[TargetName] = ("tflite",)) -> Callable[[Rule], Rule]:
    """Register the decorated function for the operators `names`, after their earlier rules."""

    def register(rule: Rule) -> Rule:
        for target in targets:
            for name in names:
                _RULES.setdefault((target, name), []).append(rule)
        return rule

    return register


def replacement(site: Site) -> Replacement:
    """That of the first rule which has one."""
    target, is_custom = site.goal, site.name.startswith(CUSTOM_PREFIX)
    if site.name not in ops.definitions() or not site.operator.outputs or ops.definition_of(site.name).is_python:
        return None
    if any(tensor.is_variable for tensor in site.outputs):
        return None
    rules = (*_RULES.get((target.name, site.name), ()), *(() if is_custom else _RULES.get((target.name, ANY), ())))
    try:
        return next((results for rule in rules if (results := rule(site)) is not None), None)
    except (ModelError, UnsupportedError) as error:
        if ("CUSTOM" if is_custom else site.name) not in target.operators:
            raise
        target.stuck.setdefault(site.name, Fault.of(error).problem)
        return None


def assign(target: Value, value: Value) -> Value:
    """Copy `value` into `target` in each run.

    LiteRT may let RESHAPE share memory, and computes GATHER of constants only once; XNNPACK knows no variables.
    """
    builder = target.builder
    operator = Operator("SELECT_V2", (builder.constant_value(True).index, value.index, value.index), (target.index,))
    builder.record(operator)
    builder.pinned.add(operator)
    return target
