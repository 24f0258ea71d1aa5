"""A network pickles as its model, its settings and its state. Whoever loads it compiles it for their own CPU.

Those are made of private classes, which change. So they go as pickles within the pickle, and are opened only by the
version that wrote them. Stored pickles name `restored`: it must keep its place, and take the version first.
"""

import hashlib
import os
import pickle
from collections import OrderedDict
from typing import Any

from nnkiln._version import VERSION
from nnkiln.graph import ModelError
from nnkiln.runtime.locks import Turns
from nnkiln.runtime.network import Network, stages_for
from nnkiln.runtime.stages import Stages

# A pool sends its function, and so the network, with every task. The last few keep their code.
_MOST_KEPT = 2
_KEPT: OrderedDict[tuple[object, ...], Stages] = OrderedDict()
_KEEPING = Turns()


def reduced(network: Network) -> tuple[Any, ...]:
    stages = network._stages
    with network._turn():
        state = pickle.dumps(network._state)
    return restored, (VERSION, pickle.dumps((stages.model, stages.settings)), network._key, state)


def restored(version: str, *parts: Any) -> Network:
    if version != VERSION:
        raise ModelError(
            f"this network was pickled by nnkiln {version}, and this is {VERSION}. Compile its model again; to keep "
            "a model, use nnkiln.save."
        )
    recipe, signature, state = parts
    key = hashlib.sha256(recipe).digest(), *sorted(item for item in os.environ.items() if item[0].startswith("NNKILN_"))
    with _KEEPING.lock:
        if key not in _KEPT:
            model, settings = pickle.loads(recipe)
            _KEPT[key] = stages_for(model, **settings)
        _KEPT.move_to_end(key)
        stages = _KEPT[key]
        if len(_KEPT) > _MOST_KEPT:
            _KEPT.popitem(last=False)
    network = Network(stages, signature)
    network._state = pickle.loads(state)
    network._prepare()
    return network
