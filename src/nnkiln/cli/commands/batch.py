"""`nnkiln batch`: one model over many inputs."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Annotated

import typer

from nnkiln.cli import display, options
from nnkiln.cli.destinations import check_apart, load_model
from nnkiln.graph import InputError
from nnkiln.graph.entries import readable

_MOST_LISTED = 100  # notes on single inputs in the JSON; standard error gets them all


@options.with_compiling()
def batch(
    model_path: options.ModelPath,
    inputs: Annotated[
        list[str], typer.Argument(help="Folders, files or quoted patterns; or one .npy file with a row for each input.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", readable=False, help="A .jsonl, .csv or .npy file. A stopped run resumes.")
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start over, whatever the output holds.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="How many processes; by default, one a core.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use this Ray cluster; `local` starts one here.")
    ] = None,
    labels: options.Labels = None,
    top: options.Top = None,
    values: Annotated[
        bool, typer.Option("--values", help="Write all values, even if the model has labels or finds objects.")
    ] = False,
    draw: Annotated[
        Path | None,
        typer.Option(metavar="DIR", readable=False, help="Write each image here, with what was found in it."),
    ] = None,
    threshold: options.Threshold = None,
    iou: options.Iou = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    *,
    compiling: options.Compiling,
    as_json: options.AsJson = False,
) -> None:
    """Run a model over a data set, on all cores or on a Ray cluster."""
    from nnkiln.backends.cpu.host.cores import usable_cores
    from nnkiln.tools.batch import planning, scheduler
    from nnkiln.tools.batch.cluster import RayWorkers, connect
    from nnkiln.tools.batch.drawings import Drawings
    from nnkiln.tools.batch.encodings import Parts, files_for
    from nnkiln.tools.batch.job import Task
    from nnkiln.tools.batch.journal import checkpoint_path, open_journal
    from nnkiln.tools.batch.review import Kept, review
    from nnkiln.tools.batch.settings import Settings
    from nnkiln.tools.batch.sources import open_source
    from nnkiln.tools.batch.workers import LocalWorkers
    from nnkiln.tools.inputs.ports import ports_of
    from nnkiln.tools.outputs.objects import Limits
    from nnkiln.tools.outputs.readings import LabelFile

    raw = values or output.suffix.lower() == ".npy"
    if raw and (labels or top):
        raise typer.BadParameter("they do not go with --values or an .npy output", param_hint="--labels and --top")
    started, scaling, paths = time.perf_counter(), options.scaling(mean, std), files_for(output)
    checkpoint = checkpoint_path(output)
    # An earlier run's results may lie among the inputs. Any other file there is an input.
    own = [path for path in paths if checkpoint.exists() or not (path.is_file() and path.stat().st_size)]
    source, (model, model_files) = open_source(inputs, [*own, checkpoint]), load_model(model_path)
    drawings = Drawings(draw, inputs, source.paths) if draw else None
    check_apart(
        [*paths, checkpoint, *(map(drawings.path_for, source.paths) if drawings else ())],
        chain(model_files, [labels], source.paths),
    )
    ports = ports_of(model, compiling.signature, rate)
    threads = compiling.threads or 1  # the workers fill the cores
    network = replace(compiling, threads=threads).compile(model)
    files, label_file = dict(readable(model.files)), LabelFile.read(labels) if labels else None
    task = Task(network, ports, scaling, files, label_file, top, raw, Limits(threshold, iou), draw is not None)
    job, notes = planning.plan(task, source, output)
    notes = [*ports.notes, *notes, *display.fallback_notes(network, compiling.backend)]
    if not as_json:
        display.notes(notes)

    total, uses_gpu = len(source), compiling.backend == "opencl"
    count = workers or max(usable_cores() // threads, 1)
    runner = compiling.backend, compiling.precision
    first_drawing = drawings.path_for(next(iter(source.paths))).as_posix() if drawings else None
    settings = Settings(model, task, runner, compiling.signature, rate, scaling, first_drawing)

    def reviewer(streams: Sequence[IO[bytes]], header: Parts, done: int) -> Kept:
        with closing(LocalWorkers(job, 1, uses_gpu)) as worker:
            return review(streams, header, done, source, job, lambda item: scheduler.alone(item, job, worker))

    remarked = 0
    try:
        with open_journal(paths, source, settings, job.encoding, None if overwrite else reviewer) as journal:
            display.notes(journal.notes)
            notes += journal.notes
            if (earlier := journal.done) < total:
                if earlier:
                    display.notes([f"going on after the {earlier:,} inputs that an earlier run has done"])
                pool = (
                    LocalWorkers(job, min(count, total - earlier), uses_gpu)
                    if ray is None
                    else RayWorkers(job, connect(ray, count * threads), workers, threads, uses_gpu)
                )
                with closing(pool), display.progress(earlier, total) as advance:
                    for done in scheduler.results(source, earlier, job, pool):
                        for name, contents in done.drawings:  # first, so that a resumed run misses none
                            assert drawings
                            drawings.write(name, contents)
                        journal.append(done)
                        remarks = [f"{name}: {remark}" for name, remark in done.remarks]
                        notes += remarks[: max(_MOST_LISTED - remarked, 0)]
                        remarked += len(remarks)
                        advance(done.count, [*(f"skipped {name!r}: {why}" for name, why in done.failures), *remarks])
    except KeyboardInterrupt:
        display.notes(["stopped; run the same command again to go on"])
        raise

    seconds, failed = time.perf_counter() - started, journal.failed
    if as_json:
        counts = {"inputs": total, "succeeded": total - failed, "failed": failed, "done_earlier": earlier}
        notes += [f"and notes on {remarked - _MOST_LISTED:,} more input(s)"] * (remarked > _MOST_LISTED)
        display.as_json({"output": str(output), **counts, "seconds": seconds, "notes": notes})
    elif earlier == total:
        display.line(f"{output} holds the results of all {total:,} input(s) already; {failed:,} were skipped")
    else:
        speed = f"{seconds:.1f} s, {(total - earlier) / seconds:,.0f} a second"
        display.line(f"{total - failed:,} of {total:,} input(s) done and {failed:,} skipped, in {output} ({speed})")
    if failed == total:
        raise InputError(f"none of the {total:,} inputs could be used")
