"""Language bundles with a damaged part. Opening one, generating and chatting must give text or an nnkiln.Error."""

import json
import random
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import numpy as np
from support import bundles
from support.decoders import Decoder

import nnkiln
from fuzz import mutations
from nnkiln.formats import serialize
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph.errors import filtered_warnings
from nnkiln.llm import decoder, signatures
from nnkiln.runtime.settings import Settings

_SMALL = Decoder(layers=1, width=8, heads=2, kv_heads=1, head=4, inner=8, cache=48)
_SHAPES = _SMALL, replace(_SMALL, mask=None), replace(_SMALL, window=3, ring=5, embedder=True, per_layer=True)
_SETTINGS = {1: {2: bundles.START}, 2: [{2: ".<end>"}, {1: {1: (5, 6)}}], 3: bundles.AFFIXES, 5: 40, 9: {1: (7,)}}
_SETTINGS |= {4: {1: 2, 2: 5, 3: 0.5, 4: 0.8, 5: 1}, 10: 1, 13: {1: {1: (0,)}}}
_EXECUTOR = {1: {2: [dict.fromkeys(range(1, 5), "kv_cache_k_0") | {6: 1}], 3: {3: 3}}}
_MEDIAPIPE = {4: 1, 5: ["<end>"], 7: (1,), 8: {1: "a", 2: "<turn>", 3: "<end>"}}
_NAMES = [*signatures.ROLES, signatures.LOGITS, "kv_cache_k_0", "kv_cache_v_0", "other"]


@cache
def _model(shape):
    return nnkiln.load(serialize(shape.model()))


def target(number):
    rng = random.Random(number)
    with np.errstate(all="ignore"), filtered_warnings("ignore"):
        try:
            contents = _bundle(rng)
        except nnkiln.Error:
            return "not written"
    reached = "refused"
    on_the_reference = mock.patch.object(decoder, "Settings", partial(Settings, "reference"))
    with filtered_warnings("error"), on_the_reference:
        try:
            model, reached = nnkiln.LanguageModel(contents), "opened"
            text = "".join(model.generate("the é<end> turn of hello", max_tokens=3)) + model.detokenize(
                model.tokenize("é")
            )
            chat, reached = model.chat(), "generated"
            for _ in range(2):
                text = "".join(chat.send(f"{text[:3]}<end>", max_tokens=2))
        except nnkiln.Error:
            return reached
    return "chatted"


def _bundle(rng):
    shape, how = rng.choice(_SHAPES), rng.randrange(8)

    def perhaps(contents, when):
        return mutations.changed_bytes(rng, contents) if how == when else contents

    models = {"prefill_decode": _model(shape)}
    if shape.embedder:
        models |= {"embedder": shape.embedder_model(), "per_layer_embedder": shape.embedder_model("per_layer")}
    if how > 4:
        name = rng.choice([*models, "prefill_decode"])
        models[name] = rng.choice([_renamed, _reshaped, _changed])(rng, models[name])
    pieces = perhaps(bundles.sentencepiece(), 0)
    if rng.random() < 0.2:
        members = {f"TF_LITE_{name.upper()}": model for name, model in models.items()}
        return bundles.task(members | {"TOKENIZER_MODEL": pieces, "METADATA": perhaps(bundles.message(_MEDIAPIPE), 1)})
    described = (
        json.dumps(_changed_json(rng, json.loads(bundles.hugging_face()))) if how == 3 else bundles.hugging_face()
    )
    tokenizer = (bundles.HUGGING_FACE, perhaps(bundles.packed_tokenizer(described), 4))
    return bundles.litertlm(
        (bundles.SETTINGS, perhaps(bundles.message(_SETTINGS | {7: bundles.TEMPLATE * (rng.random() < 0.05)}), 1)),
        (bundles.EXECUTOR, perhaps(bundles.message(_EXECUTOR), 2)),
        (bundles.SENTENCEPIECE, pieces) if how == 0 or rng.random() < 0.3 else tokenizer,
        *((bundles.MODEL, model, name) for name, model in models.items()),
        alignment=2048,
    )


def _changed_json(rng, value):
    if not (isinstance(value, dict | list) and value and rng.random() < 0.85):
        return rng.choice([None, True, False, "", " ", "<", "a", 0, 1, 383, 5000, (1 << 32) - 1, [], {}])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    key = "added_tokens" if "added_tokens" in value and rng.random() < 0.4 else key
    value[key] = _changed_json(rng, value[key])
    return value


def _renamed(rng, model):
    signature = rng.choice(model.signatures)
    role = rng.choice(["inputs", "inputs", "outputs"])
    ends = dict(getattr(signature, role))
    old, new = rng.choice(list(ends)), rng.choice(_NAMES)
    ends |= {old: ends.get(new), new: ends[old]}
    changed = replace(signature, **{role: {name: number for name, number in ends.items() if number is not None}})
    return replace(model, signatures=tuple(changed if each is signature else each for each in model.signatures))


def _reshaped(rng, model):
    """An input or an output of any shape, which the graph no longer has to agree with."""
    at = rng.choice(model.signatures).subgraph
    subgraph = model.subgraphs[at]
    tensors, number = list(subgraph.tensors), rng.choice(subgraph.inputs + subgraph.outputs)
    shape = mutations.changed_sequence(rng, tensors[number].shape, lambda size: abs(mutations.integer(rng, size or 1)))
    tensors[number] = replace(tensors[number], shape=shape)
    return replace(
        model, subgraphs=(*model.subgraphs[:at], replace(subgraph, tensors=tuple(tensors)), *model.subgraphs[at + 1 :])
    )


def _changed(rng, model):
    return mutations.changed_graph(rng, model, dialect("tflite"))
