"""The models of an nnpackage as one, by its manifest's pkg-inputs, pkg-outputs and model-connect."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from nnkiln.graph import Model, ModelError, UnsupportedError, validate
from nnkiln.graph.entries import readable
from nnkiln.graph.limits import MAX_LIST_ITEMS
from nnkiln.graph.model import METADATA_BY_INDEX, Flaws, damage_of, subgraph_at, with_file_details
from nnkiln.graph.validation import check_counts
from nnkiln.transform.joining import End, joined


def connected(models: Sequence[Model], manifest: Mapping[str, Any]) -> Model:
    subgraphs = [subgraph_at(model, index) for model in models for index in range(len(model.subgraphs))]
    check_counts(subgraphs)
    if sum(len(subgraph.tensors) + 1 for subgraph in subgraphs) > MAX_LIST_ITEMS:
        raise ModelError(f"its models have tensors past the limit of {MAX_LIST_ITEMS:,} in all")

    def end(triple: object, role: Literal["inputs", "outputs"]) -> End:
        if not (match := isinstance(triple, str) and re.fullmatch(":".join([r"\s*(\d{1,9})\s*"] * 3), triple)):
            raise ModelError(f'its manifest has {triple!r:.60} where "model:subgraph:position" belongs')
        model, subgraph, position = map(int, match.groups())
        if model >= len(models):
            raise ModelError(f"its manifest names {triple!r}, but only {len(models)} models")
        if subgraph:
            raise UnsupportedError(f"its manifest names {triple!r}; as in onert, only subgraph 0 can be connected")
        if position >= (count := len(getattr(models[model].subgraphs[0], role))):
            raise ModelError(f"its manifest names {triple!r}, but model {model} has {count} {role[:-1]}(s)")
        return model, position

    inputs = [end(triple, "inputs") for triple in _list(manifest, "pkg-inputs")]
    outputs = [end(triple, "outputs") for triple in _list(manifest, "pkg-outputs")]
    links = [
        (end(triple, "inputs"), end(link.get("from"), "outputs"))
        for link in _list(manifest, "model-connect")
        for triple in _list(link, "to")
    ]
    if not outputs:
        raise ModelError('its manifest connects models, but has no "pkg-outputs"')
    unfed = {(number, at) for number, model in enumerate(models) for at in range(len(model.subgraphs[0].inputs))}
    for fed in (*inputs, *(target for target, _ in dict.fromkeys(links))):
        if fed not in unfed:
            raise ModelError(f"its manifest feeds input {fed[1]} of model {fed[0]} twice")
        unfed.remove(fed)
    if unfed:
        raise ModelError("its manifest feeds nothing to input {1} of model {0}".format(*min(unfed)))
    validate(whole := joined(models, inputs, outputs, dict(links)))
    return _with_details(whole, models)


def _list(table: object, key: str) -> list[Any]:
    items = table.get(key, []) if isinstance(table, dict) else None
    if not isinstance(items, list):
        raise ModelError(f'its manifest has no list for "{key}"')
    return items


def _with_details(whole: Model, models: Sequence[Model]) -> Model:
    """A model's entries describe that model, and would mislead under their own names."""
    metadata, files, unread = dict[str, bytes](), dict[str, bytes](), []
    for number, model in enumerate(models):
        metadata |= {
            f"{number}/{n}": data for n, data in readable(model.metadata).items() if n not in METADATA_BY_INDEX
        }
        files |= {f"{number}/{name}": data for name, data in readable(model.files).items()}
        unread += [f"model {number}: {damage}" for damage in damage_of(model)]
    description = "; ".join(dict.fromkeys(model.description for model in models if model.description))
    whole = replace(whole, description=description, metadata=metadata, files=files)
    return with_file_details(whole, {}, Flaws(unread=tuple(unread)))
