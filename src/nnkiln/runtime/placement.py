"""Which operators a compiling back end takes, and how the user learns of those that it does not."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from sys import _getframe
from typing import TYPE_CHECKING

from nnkiln.backends import reference
from nnkiln.backends.interface import Backend
from nnkiln.graph import Model, TooLargeToCompile, UnsupportedError
from nnkiln.graph.limits import MAX_COMPILED_ELEMENTS
from nnkiln.ops import Node, ValueNeeded, definition_of
from nnkiln.transform.specialize import Call, Unresolved, Walk

if TYPE_CHECKING:
    from nnkiln.transform.pauses import Pause

PYTHON_OPERATOR = "it is a Python function"
_MOST_LISTED = 12
MOST_REFUSALS = 200  # that an error lists
_PACKAGE = str(Path(__file__).parents[1])


class FallbackWarning(RuntimeWarning):
    """Some operators run on another back end than the one that was asked for, such as the far slower reference."""


@dataclass(frozen=True)
class Placement:
    op: str
    backend: str
    reason: str = ""  # why that is not the back end that was asked for


def obstacle(node: Node) -> str:
    """Why a node with fixed shapes cannot be compiled; empty if it can."""
    from nnkiln.compiler.lowering.registry import HOST_ONLY_TYPES, can_lower, rule_for  # not for a cached run

    try:
        if can_lower(node):
            return ""
    except ValueNeeded as error:
        return f"{node.input(error.position).name!r} is not a constant"
    for body in node.bodies if isinstance(node, Call) else ():
        for inner in body.nodes:
            if reason := obstacle(inner):
                return f"in subgraph {body.index}, {inner}: {reason}"
    for tensor in (*node.inputs, *node.outputs):
        if tensor is not None and tensor.dtype in HOST_ONLY_TYPES:
            return f"it works on {tensor.dtype} tensors"
        if tensor is not None and tensor.size > MAX_COMPILED_ELEMENTS:
            return str(TooLargeToCompile(f"a tensor of {tensor.size:,} elements"))
    return "it has no kernel for these types and options" if rule_for(node.name) else "it has no kernel"


def never_compiles(node: Node) -> bool:
    """Whatever its shapes are."""
    from nnkiln.compiler.lowering.registry import HOST_ONLY_TYPES, rule_for

    return not rule_for(node.name) or any(t and t.dtype in HOST_ONLY_TYPES for t in (*node.inputs, *node.outputs))


def compiled_pause(walk: Walk, nodes: list[Node], unresolved: Unresolved) -> tuple[Walk, list[Node], "Pause"] | None:
    """`paused`, unless that leaves the reference to do the counting."""
    from nnkiln.transform.pauses import paused  # few models need it

    found = paused(walk, nodes, unresolved)
    return None if found and found[2].counted and obstacle(found[1][-1]) else found


def grows_compiled(unresolved: Unresolved, backend: Backend) -> bool:
    """Whether it is a loop all of whose rounds can run on a few general programs."""
    return backend.takes_run_time_sizes and unresolved.rounds is not None and not obstacle(unresolved.rounds)


def reason_for(node: Node, reason: str) -> str:
    return PYTHON_OPERATOR if reason and definition_of(node.name).is_python else reason


def listing(lines: list[str], most: int = _MOST_LISTED) -> str:
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + more)


def where(name: str, subgraph: int, index: int) -> str:
    return f"{name} (operator {index}{f' of subgraph {subgraph}' if subgraph else ''})"


class Fallbacks:
    """The operators that have run, or will run, elsewhere: a reason and a back end for each (subgraph, index)."""

    def __init__(self, model: Model, backend: str, strict: bool) -> None:
        self._model, self._backend, self.strict = model, backend, strict
        self.reasons: dict[tuple[int, int], str] = {}
        self.backends: dict[tuple[int, int], str] = {}
        self._warned_of: set[str] = set()
        self._unsaid: list[str] = []

    def add(self, reasons: Mapping[tuple[int, int], str], instead: str = reference.NAME) -> None:
        other = f"{'slower ' * (instead != 'cpu')}{instead} back end"
        names = {(graph, at): self._model.subgraphs[graph].operators[at].name for graph, at in reasons}
        lines = {key: f"{where(names[key], *key)}: {reason}" for key, reason in reasons.items()}
        if self.strict and lines:
            raise UnsupportedError(
                f"the {self._backend} back end cannot run{listing(list(lines.values()))}\n"
                f"Without `strict`, such operators run on the {other}."
            )
        self.reasons.update(reasons)
        self.backends.update(dict.fromkeys(reasons, instead))
        unforeseen = [line for key, line in lines.items() if reasons[key] != PYTHON_OPERATOR]
        if unforeseen and instead not in self._warned_of:
            self._warned_of.add(instead)
            self._unsaid.append(f"running on the {other} instead of {self._backend}:{listing(unforeseen, 3)}")

    def warn(self) -> None:
        """Of what was added. Call it on the user's thread, so that the warning points to their line."""
        with suppress(IndexError):
            while True:
                warnings.warn(self._unsaid.pop(0), FallbackWarning, stacklevel=_levels_to_caller())


def _levels_to_caller() -> int:
    frame, level = _getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return level
