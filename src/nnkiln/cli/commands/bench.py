"""`nnkiln bench`: how long one inference takes, alone or in turns with LiteRT."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer

import nnkiln
from nnkiln.cli import display, options

_OURS = "nnkiln"


@options.with_compiling()
def bench(
    model_path: options.ModelPath,
    input_files: options.InputFiles = None,
    against: Annotated[
        Literal["litert"] | None, typer.Option(help="Also time this runtime, in turns with nnkiln.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="About how long to time each runtime.")] = 1.0,
    rounds: Annotated[int, typer.Option(min=1, help="How many turns each runtime takes.")] = 15,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    *,
    compiling: options.Compiling,
    as_json: options.AsJson = False,
) -> None:
    """Time a model, on the given inputs or on seeded random ones."""
    from nnkiln.runtime import engine_of
    from nnkiln.tools.bench import litert_peer
    from nnkiln.tools.bench.machine import cpu_name
    from nnkiln.tools.bench.timing import interleave, wait_for_other_threads
    from nnkiln.tools.inputs.ports import ports_of

    if not seconds >= 0:  # NaN passes the range check
        raise typer.BadParameter("it must be a number", param_hint="--seconds")
    model = nnkiln.load(model_path)
    inputs, notes = options.inputs_to_time(input_files, ports_of(model, compiling.signature, rate), mean, std)
    start = time.perf_counter()
    network = compiling.compile(model)
    network.run(*inputs)
    first_result = time.perf_counter() - start

    threads = engine_of(network).threads or compiling.threads or 1  # LiteRT gets as many
    contenders: dict[str, Callable[[], object]] = {_OURS: lambda: network.run(*inputs)}
    if against is not None:
        call = litert_peer.litert_call(model, inputs, threads, compiling.signature)
        contenders[litert_peer.litert_title()] = call
    timings = interleave(contenders, seconds, rounds, settle=wait_for_other_threads if against else None)
    speedups = [timings[_OURS].speedup_over(timing) for name, timing in timings.items() if name != _OURS]
    result = {
        "cpu": cpu_name(),
        "device": engine_of(network).device or None,
        "backend": compiling.backend,
        "threads": threads,
        "rounds": rounds,
        "first_result_seconds": first_result,
        "runtimes": [
            {"name": name, "seconds": asdict(timing.seconds), "calls_per_round": timing.calls_per_round}
            for name, timing in timings.items()
        ],
        "speedup": asdict(speedups[0]) if speedups else None,
        "notes": notes + display.fallback_notes(network, compiling.backend),
    }
    (display.as_json if as_json else _show)(result)


def _show(result: dict[str, Any]) -> None:
    display.notes(result["notes"])
    processor = result["device"] or result["cpu"]
    display.line(f"{processor}; {result['backend']} back end, {result['threads']} thread(s), {result['rounds']} rounds")
    display.line(f"compiling and the first run took {result['first_result_seconds']:.2f} s")
    display.line()
    rows = []
    for runtime in result["runtimes"]:
        median, low, high = (f"{1000 * runtime['seconds'][key]:#.4g}" for key in ("median", "low", "high"))
        rows.append((runtime["name"], median, f"{low} to {high}", runtime["calls_per_round"]))
    display.table(["runtime", "median ms>", "middle half of rounds>", "calls a round>"], rows)
    if speedup := result["speedup"]:
        display.line()
        display.line(
            f"nnkiln runs at {speedup['median']:.2f}x the speed of {result['runtimes'][1]['name']} "
            f"(middle half: {speedup['low']:.2f}x to {speedup['high']:.2f}x)"
        )
