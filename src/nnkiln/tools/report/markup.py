"""Builds HTML and SVG. Whatever is not Markup already is escaped, so text from a model cannot become an element."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from nnkiln.graph.text import spelled_out


class Markup(str):
    pass


Content: TypeAlias = str | Iterable["Content"]


def tag(name: str, /, *children: Content, **attributes: str | float) -> Markup:
    """In an attribute's name, `_` stands for `-`, and a last one is dropped: `class_`, `data_value`."""
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{''.join(pairs)}>{joined(children)}</{name}>")


def joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(html.escape(spelled_out(content)))
    return Markup("".join(map(joined, content)))


def _attribute(value: str | float) -> str:
    return joined(f"{value:.6g}" if isinstance(value, float) else str(value))
