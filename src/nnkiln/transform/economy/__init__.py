"""Takes work out of a run of nodes, just before they are lowered. Nothing here happens on a run from the cache.

Only the tensors that are read afterwards keep their shapes and their elements, so whatever a user asks for is whole.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from nnkiln.ops import Node
from nnkiln.transform.economy.channels import without_idle_channels
from nnkiln.transform.economy.crops import cropped
from nnkiln.transform.economy.editing import Editor
from nnkiln.transform.economy.linear import merged
from nnkiln.transform.specialize import Call


def with_less_work(nodes: Sequence[Node], wanted: Collection[int], channel_multiple: int = 16) -> list[Node]:
    """Nodes that give the same tensors `wanted`. Layers keep a multiple of so many channels, to fill their vectors."""
    editor = Editor(wanted)
    edited = cropped(editor, merged(editor, [_with_lighter_bodies(node, channel_multiple) for node in nodes]))
    return without_idle_channels(editor, edited, channel_multiple)


def _with_lighter_bodies(node: Node, multiple: int) -> Node:
    if not isinstance(node, Call):
        return node
    bodies = (replace(body, nodes=with_less_work(body.nodes, body.outputs, multiple)) for body in node.bodies)
    return replace(node, bodies=tuple(bodies))
