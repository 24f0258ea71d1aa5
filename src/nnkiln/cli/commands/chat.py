"""`nnkiln chat`: a conversation with a language model, a line of standard input for each message."""

import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import nnkiln
from nnkiln.cli import display, options
from nnkiln.graph import InputError

_NEW = "/new"


def chat(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", readable=False, help="A .litertlm or .task file.")],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer just this, and end.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="An instruction before the conversation.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue each text as it is, with no template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(min=0, help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 always picks the best token.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample among so many of the best tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the best that make up this share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the sampling repeatable.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="By default one a core.")] = None,
    backend: options.Backend = "cpu",
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Talk to a language model. Ctrl-C stops an answer, /new starts over, and Ctrl-D ends the chat."""
    from nnkiln.formats.language import LanguageSettings
    from nnkiln.llm.model import decoder_of
    from nnkiln.llm.sampling import Sampler

    if raw and system is not None:
        raise typer.BadParameter("it needs the template, which --raw leaves out", param_hint="--system")
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    try:
        Sampler(LanguageSettings(), **sampling)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    model = nnkiln.LanguageModel(bundle, threads, backend=backend, device=device)

    def begin() -> Callable[[str], Iterator[str]]:
        return partial(model.generate if raw else model.chat(system).send, max_tokens=max_tokens, **sampling)

    send, decoder = begin(), decoder_of(model)
    notes = decoder.unused + display.language_notes(decoder)
    display.notes([] if as_json else notes)
    turns: list[dict[str, Any]] = []
    for text in _lines() if prompt is None else [prompt]:
        if prompt is None and text.strip() == _NEW:
            send = begin()
            continue
        turns.append(turn := dict[str, Any](prompt=text, answer="", error=None))
        try:
            with _ended_by_ctrl_c(prompt is None), display.streaming(not as_json) as show:
                for piece in send(text):
                    turn["answer"] += piece
                    show(piece)
        except InputError as error:
            turn["error"] = str(error)
            display.error(
                str(error) + f"\nthe conversation is kept; {_NEW} starts another" * (not raw and prompt is None)
            )
    if as_json:
        display.as_json({"turns": turns, "notes": notes})
    if any(turn["error"] for turn in turns) and (prompt is not None or not sys.stdin.isatty()):
        raise typer.Exit(1)


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        encoding = None if sys.stdin.isatty() else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)  # a bad line ends no chat
    if not sys.stdin.isatty():
        yield from filter(None, map(str.rstrip, sys.stdin))
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` its editing keys)
    display.notes([f"Ctrl-C stops an answer, {_NEW} starts over, and Ctrl-D ends the chat"])
    with suppress(EOFError):
        yield from filter(None, map(str.rstrip, iter(partial(input, "> " if sys.stdout.isatty() else ""), None)))
    print(file=sys.stderr)


@contextmanager
def _ended_by_ctrl_c(goes_on: bool) -> Iterator[None]:
    """Within the block, Ctrl-C ends the block and not the command."""
    usual = signal.getsignal(signal.SIGINT)
    if not (goes_on and callable(usual) and threading.current_thread() is threading.main_thread()):
        yield
        return
    try:
        with suppress(KeyboardInterrupt):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            yield
    finally:
        signal.signal(signal.SIGINT, usual)
