"""`nnkiln bench`: how long one inference takes, alone or in turns with LiteRT."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nnkiln.cli import display, options

if TYPE_CHECKING:
    from nnkiln.formats.bundles import Bundle
    from nnkiln.graph import Array, Model

_OURS = "nnkiln"
_TUNE_SECONDS, _NOTE_SECONDS = 120, 5


@options.with_compiling()
def bench(
    model_path: Annotated[Path | None, options.MODEL_ARGUMENT] = None,
    input_files: options.InputFiles = None,
    suite: Annotated[
        bool, typer.Option("--suite", help="Instead of a model, time and check six built-in ones, for a report.")
    ] = False,
    against: Annotated[
        Literal["litert"] | None, typer.Option(help="Also time this runtime, in turns with nnkiln.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="About how long to time each runtime.")] = 1.0,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="How many turns each runtime takes: 15, or 5 of a language model.")
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="For opencl: first find faster tiles on this device, and keep them.")
    ] = False,
    tune_seconds: Annotated[
        float | None, typer.Option(min=0, max=86400, help=f"How long --tune may search; {_TUNE_SECONDS} by default.")
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, help="For a language model: 128 by default.")] = None,
    answer_tokens: Annotated[int | None, typer.Option(min=1, help="For a language model: 64 by default.")] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    *,
    compiling: options.Compiling,
    as_json: options.AsJson = False,
) -> None:
    """Time a model, on the given inputs or on seeded random ones. A language model gets a prompt, and answers it."""
    from nnkiln.formats.bundles import DECODER
    from nnkiln.formats.loading import find, loading, model_in
    from nnkiln.runtime import engine_of
    from nnkiln.tools.bench import litert_peer
    from nnkiln.tools.bench.machine import cpu_name
    from nnkiln.tools.bench.timing import interleave, wait_for_other_threads
    from nnkiln.tools.inputs.ports import ports_of

    if not seconds >= 0:  # NaN passes the range check
        raise typer.BadParameter("it must be a number", param_hint="--seconds")
    if tune_seconds is not None and not (tune and tune_seconds >= 0):
        raise typer.BadParameter("it is a number, for --tune", param_hint="--tune-seconds")
    if tune and compiling.backend != "opencl":
        raise typer.BadParameter(
            f"the {compiling.backend} back end has nothing to tune; add --backend opencl", param_hint="--tune"
        )
    if suite:
        if model_path or tune or compiling.signature or prompt_tokens or answer_tokens or mean or std or rate:
            raise typer.BadParameter("it takes no model, nor any option about one", param_hint="--suite")
        _run_suite(compiling, seconds, rounds or 15, against is not None, as_json)
        return
    if model_path is None:
        raise typer.BadParameter("give one, or --suite", param_hint="MODEL")
    with loading(model_path):
        found, part = find(model_path)
    if not (isinstance(found, tuple) or part or compiling.signature) and found.main == DECODER:
        if tune:
            raise typer.BadParameter("of a language model, pick a --signature", param_hint="--tune")
        if input_files or against or compiling.strict or compiling.precision != "float32":
            raise typer.BadParameter(
                "with inputs, --against, --precision or --strict, pick one", param_hint="--signature"
            )
        result = _of_language(model_path, found, compiling, rounds or 5, prompt_tokens, answer_tokens)
        (display.as_json if as_json else _show_language)(result)
        return
    if prompt_tokens or answer_tokens:
        raise typer.BadParameter("it is for a whole bundle of a language model", param_hint="a number of tokens")
    with loading(model_path):
        model, rounds = model_in(found, part), rounds or 15
    inputs, notes = options.inputs_to_time(input_files, ports_of(model, compiling.signature, rate), mean, std)
    allowed = _TUNE_SECONDS if tune_seconds is None else tune_seconds
    tuning = _tuned(model, compiling, inputs, allowed, seconds) if tune else None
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
        **({"tuning": tuning} if tuning else {}),
        "notes": notes + display.fallback_notes(network, compiling.backend),
    }
    (display.as_json if as_json else _show)(result)


def _tuned(
    model: "Model", compiling: options.Compiling, inputs: "list[Array]", allowed: float, seconds: float
) -> dict[str, Any]:
    from nnkiln.runtime.settings import Settings
    from nnkiln.tools.bench.tuning import Tuner

    settings = Settings(**{name: value for name, value in asdict(compiling).items() if name != "signature"})
    tuner, start, shown = Tuner(model, settings, compiling.signature, inputs), time.monotonic(), -math.inf
    outcome = tuner.outcome
    display.notes([f"tuning for up to {allowed:g} s; Ctrl-C keeps what has been found"])
    try:
        for _ in tuner.rounds(allowed):
            if (taken := time.monotonic() - start) > shown + _NOTE_SECONDS:
                found, shown = f"faster ones for {len(outcome.winners)} of {outcome.layers} layers", taken
                display.notes([f"{taken:.0f} s: {outcome.tried} tiles tried, {found}"])
        tuner.compare(seconds)
    except KeyboardInterrupt:
        display.notes([f"tuning stopped; faster tiles for {len(outcome.winners)} layers are kept"])
        raise
    assert outcome.before and outcome.after
    return {
        "layers": outcome.layers,
        "faster_layers": len(outcome.winners),
        "tiles_tried": outcome.tried,
        "tiles_refused": outcome.refused,
        "seconds_before": asdict(outcome.before),
        "seconds_after": asdict(outcome.after),
    }


def _show_tuning(tuning: dict[str, Any]) -> None:
    if not tuning["layers"]:
        display.line("nothing was tuned: the model has no convolution or matrix product with tiles on the device")
        return
    before, after = (1000 * tuning[key]["median"] for key in ("seconds_before", "seconds_after"))
    refused = f", of which the driver failed on {tuning['tiles_refused']}" * bool(tuning["tiles_refused"])
    display.line(f"tuning tried {tuning['tiles_tried']} tiles{refused}")
    display.line(
        f"it kept faster ones for {tuning['faster_layers']} of {tuning['layers']} layers: "
        f"{before:#.4g} ms before, {after:#.4g} ms after"
    )


def _run_suite(compiling: options.Compiling, seconds: float, rounds: int, has_peer: bool, as_json: bool) -> None:
    """The table is Markdown, and each row appears as it is measured."""
    from nnkiln.tools.bench import litert_peer, suite

    def show(*cells: object) -> None:
        if not as_json:
            display.line(f"| {' | '.join(map(str, cells))} |")

    result, rows = suite.machine(), list[dict[str, Any]]()
    for row in suite.rows(compiling.compile, compiling.precision, seconds, rounds, has_peer):
        if not rows and not as_json:
            versions = ", ".join(" ".join(each) for each in result["versions"].items())
            target = f" for {row['target']}" if row["target"] else ""
            display.line(f"{result['cpu']}, {result['system']}; {versions}")
            display.line(f"{row['backend']} back end{target}, {row['threads']} thread(s)")
            display.line()
            of_peer = [f"{litert_peer.litert_title()}, ms", "speed-up"] if has_peer else []
            show("model", "type", "ms", *of_peer, "result")
            show("---", "---", *["--:"] * (3 if has_peer else 1), "---")
        times = [f"{1000 * each:#.4g}" for each in (row["seconds"], row["litert_seconds"]) if each]
        speedup = [f"{row['speedup']:.2f}x"] if has_peer else []
        show(row["model"], row["type"], *times, *speedup, "right" if row["is_right"] else "WRONG")
        rows.append(row)
    if as_json:
        display.as_json(result | {"rows": rows})
    if not all(row["is_right"] for row in rows):
        raise typer.Exit(1)


def _of_language(
    path: Path,
    bundle: "Bundle",
    compiling: options.Compiling,
    rounds: int,
    prompt_tokens: int | None,
    answer_tokens: int | None,
) -> dict[str, Any]:
    from nnkiln.formats.language import language_settings
    from nnkiln.formats.loading import loading
    from nnkiln.llm.decoder import Decoder
    from nnkiln.llm.timing import Stopwatch
    from nnkiln.runtime.settings import Settings
    from nnkiln.tools.bench.machine import cpu_name
    from nnkiln.tools.bench.timing import Spread

    start = time.perf_counter()
    with loading(path):
        decoder = Decoder(
            bundle, language_settings(bundle), Settings(compiling.backend, compiling.threads, device=compiling.device)
        )
    answer_tokens = answer_tokens or max(min(64, decoder.length // 2), 1)
    prompt_tokens = prompt_tokens or max(min(128, decoder.length - answer_tokens), 1)
    stopwatch = Stopwatch(decoder, prompt_tokens, answer_tokens)
    first_result = time.perf_counter() - start + stopwatch()[0]
    first_tokens, later_tokens = zip(*(stopwatch() for _ in range(rounds)), strict=True)
    return {
        "cpu": cpu_name(),
        "device": decoder.engines[0].device or None,
        "backend": compiling.backend,
        "threads": decoder.engines[0].threads or 1,
        "rounds": rounds,
        "prompt_tokens": prompt_tokens,
        "answer_tokens": answer_tokens,
        "first_result_seconds": first_result,
        "prefill_tokens_per_second": asdict(Spread.of([prompt_tokens / seconds for seconds in first_tokens])),
        "decode_tokens_per_second": asdict(Spread.of([1 / seconds for seconds in later_tokens])),
        "first_token_seconds": asdict(Spread.of(first_tokens)),
        "notes": display.language_notes(decoder),
    }


def _show_language(result: dict[str, Any]) -> None:
    where = result["device"] or f"{result['cpu']}; {result['threads']} thread(s)"
    display.notes(result["notes"])
    display.line(f"{where}, {result['rounds']} rounds")
    display.line(f"loading, compiling and the first token took {result['first_result_seconds']:.2f} s")
    display.line()
    rows = []
    for title, key, factor in (
        (f"prefill of {result['prompt_tokens']} tokens, tokens/s", "prefill_tokens_per_second", 1),
        (f"decode of {result['answer_tokens']} tokens, tokens/s", "decode_tokens_per_second", 1),
        ("time to first token, ms", "first_token_seconds", 1000),
    ):
        median, low, high = (f"{factor * result[key][part]:,.1f}" for part in ("median", "low", "high"))
        rows.append((title, median, f"{low} to {high}"))
    display.table(["", "median>", "middle half of rounds>"], rows)


def _show(result: dict[str, Any]) -> None:
    display.notes(result["notes"])
    processor = result["device"] or result["cpu"]
    display.line(f"{processor}; {result['backend']} back end, {result['threads']} thread(s), {result['rounds']} rounds")
    if "tuning" in result:
        _show_tuning(result["tuning"])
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
