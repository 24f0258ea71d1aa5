"""Tries the first inputs in this process, to learn what results look like before any file is touched."""

from pathlib import Path

import numpy as np

from nnkiln.batch.encodings import encoding_for
from nnkiln.batch.job import Job, Task
from nnkiln.batch.sources import Source
from nnkiln.cache.codec import digest
from nnkiln.graph import InputError

_MOST_TRIED = 100


def plan(task: Task, source: Source, output: Path) -> tuple[Job, list[str]]:
    """The job, and notes. Labels that do not fit, and inputs of which none is any good, are refused here."""
    problems = []
    for position in range(min(len(source), _MOST_TRIED)):
        (item,) = source.items(position, position + 1)
        try:
            arrays, steps = task.infer(item)
        except InputError as error:
            problems.append(f"{item.name!r}: {error}")
        else:
            notes = [f"{item.name}, as an example: {'; '.join(steps)}"] if steps else []
            break
    else:
        if len(problems) == len(source):
            wanted = ", ".join(map(str, task.ports.inputs))
            raise InputError(f"none of the {len(source)} input(s) can be used as {wanted}; the first is {problems[0]}")
        arrays, notes = [np.zeros(info.shape, info.dtype) for info in task.network.outputs], []
    result, label_notes = task.read(arrays)
    return Job(task, encoding_for(output, result)), notes + label_notes


def settings_of(job: Job, count: int) -> str:
    """A digest of all that results depend on, but for the inputs. Threads and workers change nothing."""
    task, stages = job.task, job.task.network._stages
    runner = stages.settings["backend"], stages.settings["precision"]
    shown = task.files, task.labels and task.labels.contents, task.top, task.raw, job.encoding.header(count)
    return digest((stages.model.subgraphs, runner, task.ports, task.scaling, shown))
