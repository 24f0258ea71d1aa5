"""NNKILN_NNAPI_DUMP: a .tflite of each model that a program compiles, for programs that cannot be edited.

A model is written as soon as its graph is known: when it is compiled, or else at its first execution. The program
never fails for the dump's sake; what happened is said on standard error.
"""

import hashlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakSet

from nnkiln import formats
from nnkiln.formats import converting
from nnkiln.formats.files import replacing
from nnkiln.graph import Error, Model
from nnkiln.nnapi.operands import Definition, Operand

_lock = threading.Lock()
_dumped: WeakSet[Definition] = WeakSet()
_numbers = itertools.count(1)


def dump(model: Definition, graph: Callable[[], Model], fixed: Sequence[Operand]) -> None:
    """`fixed` are the operands whose values or sizes in this execution became constants of the graph."""
    folder = os.environ.get("NNKILN_NNAPI_DUMP")
    if not folder:
        return
    with _lock:
        if model in _dumped:
            return
        _dumped.add(model)
        number = next(_numbers)
    try:
        converted = converting.convert(converting.from_nnapi(graph()))
        contents = formats.serialize(converted.model)
        # With the digest in its name, no file is replaced by another model's, even from another process.
        path = Path(folder, f"model_{number:03}_{hashlib.sha256(contents).hexdigest()[:8]}.tflite")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as stream:
            stream.write(contents)
    except (Error, OSError) as error:
        print(f"nnkiln: cannot write model {number} to {folder!r}: {error}", file=sys.stderr, flush=True)
        return
    names = ", ".join(map(str, dict.fromkeys(fixed)))
    frozen = f"it runs only for this execution's value of {names}" if fixed else ""
    print("; ".join(filter(None, [f"nnkiln: wrote {path}", frozen, converted.problem])), file=sys.stderr, flush=True)
