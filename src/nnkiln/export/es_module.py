"""The ES module that loads a WebAssembly export."""

import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from nnkiln._version import VERSION
from nnkiln.backends.firmware.firmware import Firmware, Job
from nnkiln.export.header import describe, offset_of
from nnkiln.export.lowering import End

_ARRAYS = {"b1": "Uint8", "f2": "Uint16", "c8": "Float32", "i8": "BigInt64", "u8": "BigUint64"}
_KINDS = {"i": "Int", "u": "Uint", "f": "Float"}


def web_files(job: Job, firmware: Firmware, inputs: Sequence[End], outputs: Sequence[End]) -> dict[str, bytes]:
    """The .wasm file ends in a section whose name the module checks, as a cache may serve an older one of the two."""
    description = {
        **dict(zip(("init", "run"), job.entries, strict=True)),
        "arena": firmware.arena_address,
        "arenaBytes": firmware.arena_bytes,
        "inputs": [_port(end, firmware) for end in inputs],
        "outputs": [_port(end, firmware) for end in outputs],
        "failures": [f"{describe(failure.origins)}: {' or '.join(failure.problems)}" for failure in firmware.failures],
    }
    digest = hashlib.sha256(json.dumps(description).encode() + firmware.contents).hexdigest()
    mark, name = f"nnkiln {digest[:16]}", f"{job.prefix}.wasm"
    module = (
        f"/* Written by nnkiln {VERSION} for the target wasm32. */\n"
        f"const MODEL = {json.dumps(description | {'mark': mark})};\n"
        f'const WASM = new URL("{name}", import.meta.url);\n\n'
    ) + (resources.files(__package__) / "harness/module.mjs").read_text()
    section = bytes([0, len(mark) + 1, len(mark)]) + mark.encode()
    return {name: firmware.contents + section, f"{job.prefix}.mjs": module.encode()}


def _port(end: End, firmware: Firmware) -> dict[str, Any]:
    """A float16 comes as its bits, and a complex number as two floats."""
    tensor, stored = end.tensor, end.view.dtype.numpy
    array = _ARRAYS.get(f"{stored.kind}{stored.itemsize}") or f"{_KINDS[stored.kind]}{8 * stored.itemsize}"
    port: dict[str, Any] = {
        "name": tensor.name,
        "type": str(tensor.dtype),
        "shape": tensor.shape,
        "array": f"{array}Array",
    }
    port |= {"offset": offset_of(end, firmware), "length": end.view.size * (2 if stored.kind == "c" else 1)}
    if quantization := tensor.quantization:
        scales, points = quantization.scales.tolist(), quantization.zero_points.tolist()
        if quantization.per_channel:
            return port | {"axis": quantization.axis, "scales": scales, "zeroPoints": points}
        return port | {"scale": scales[0], "zeroPoint": points[0]}
    return port
