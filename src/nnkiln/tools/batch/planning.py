"""Tries the first inputs in this process, to learn what results look like before any file is touched."""

from pathlib import Path

import numpy as np

from nnkiln.graph import InputError
from nnkiln.tools.batch.encodings import encoding_for
from nnkiln.tools.batch.job import Job, Task
from nnkiln.tools.batch.sources import Source
from nnkiln.tools.inputs import images
from nnkiln.tools.inputs.feeding import Window
from nnkiln.tools.inputs.scaling import Unstated

_MOST_TRIED = 100


def plan(task: Task, source: Source, output: Path) -> tuple[Job, list[str]]:
    """The job, and notes. Labels that do not fit, and inputs of which none is any good, are refused here."""
    problems = []
    for position in range(min(len(source), _MOST_TRIED)):
        (item,) = source.items(position, position + 1)
        try:
            windows, steps = task.infer(item)
        except Unstated as error:
            raise InputError(f"cannot use {item.name!r}: {error}") from None
        except InputError as error:
            problems.append(f"{item.name!r}: {error}")
        else:
            notes = [f"{item.name}, as an example: {'; '.join(steps)}"] if steps else []
            break
    else:
        if len(problems) == len(source):
            wanted = ", ".join(map(str, task.ports.inputs))
            raise InputError(f"none of the {len(source)} input(s) can be used as {wanted}; the first is {problems[0]}")
        layouts = ((port.tensor.shape, images.layout_of(port.tensor)) for port in task.ports.inputs)
        frame = next((images.frame_of(shape, layout) for shape, layout in layouts if layout), None)
        windows, notes = [Window([np.zeros(info.shape, info.dtype) for info in task.network.outputs], None, frame)], []
    readings, label_notes = task.read(windows[0].arrays, windows[0].frame)
    if task.draws and len(problems) < _MOST_TRIED:
        task.drawn(windows[0])  # or it is refused here

    def needs_times() -> bool:
        return any(task.fitting(path) == "in windows" for path in source.paths)

    return Job(task, encoding_for(output, windows[0].arrays, readings, needs_times)), notes + label_notes
