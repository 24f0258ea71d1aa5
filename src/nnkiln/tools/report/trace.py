"""A profile in Chrome's trace event format, which Perfetto opens."""

import json
from typing import Any

from nnkiln.runtime.profile import Profile, Row


def chrome_trace(profile: Profile, title: str) -> str:
    """The rows lie end to end under one slice for the run. A kernel in a loop is one slice, for all its calls."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": "nnkiln"}},
        {"ph": "M", "name": "thread_name", "args": {"name": title}},
    ]
    # Whole nanoseconds, which Perfetto counts in: slices that overlapped by a rounding error would not nest.
    slices, start = [], 0
    for row in profile:
        nanoseconds = round(row.seconds * 1e9)
        if row.calls:
            slices.append(_slice(row.op or row.kernel, row.backend or "runtime", start, nanoseconds, _details(row)))
        start += nanoseconds
    events += [_slice("run", "run", 0, start, {"runs": profile.runs}), *slices]
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": [event | {"pid": 1, "tid": 1} for event in events]})


def _slice(name: str, category: str, start: int, nanoseconds: int, details: dict[str, Any]) -> dict[str, Any]:
    return {"ph": "X", "name": name, "cat": category, "ts": start / 1000, "dur": nanoseconds / 1000, "args": details}


def _details(row: Row) -> dict[str, Any]:
    names = "kernel", "tensor", "shapes", "calls", "multiply_adds", "multiply_adds_per_second", "bytes_moved"
    return {name: getattr(row, name) for name in names}
