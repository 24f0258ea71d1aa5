"""A network pickles as its model, its settings and its state. Whoever loads it compiles it for their own CPU.

Those are made of private classes, which change. So they go as pickles within the pickle, and are opened only by the
version that wrote them. Stored pickles name `restored`: it must keep its place, and take the version first.
"""

import hashlib
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from nnkiln._version import VERSION
from nnkiln.graph import ModelError
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.locks import Turns

# A pool sends its function, and so the network, with every task. The last few keep their code.
_MOST_KEPT = 2
_KEPT: OrderedDict[tuple[object, ...], SharedCode] = OrderedDict()
_KEEPING = Turns()


def reduced(engine: Engine, front_door: Callable[[Engine], object]) -> tuple[Any, ...]:
    with engine.turn():
        entry = pickle.dumps((front_door, engine.signature, engine.chosen, engine.state))
    return restored, (VERSION, pickle.dumps((engine.code.model, engine.code.settings)), entry)


def restored(version: str, *parts: bytes) -> object:
    if version != VERSION:
        raise ModelError(
            f"this network was pickled by nnkiln {version}, and this is {VERSION}. Compile its model again; to keep "
            "a model, use nnkiln.save."
        )
    recipe, entry = parts
    key = hashlib.sha256(recipe).digest(), *sorted(item for item in os.environ.items() if item[0].startswith("NNKILN_"))
    with _KEEPING.lock:
        if key not in _KEPT:
            _KEPT[key] = SharedCode(*pickle.loads(recipe))
        _KEPT.move_to_end(key)
        code = _KEPT[key]
        if len(_KEPT) > _MOST_KEPT:
            _KEPT.popitem(last=False)
    front_door, signature, shapes, state = pickle.loads(entry)
    engine = Engine(code, signature, shapes)
    engine.state = state
    return front_door(engine)
