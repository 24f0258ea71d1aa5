"""The `nnkiln` command: argument parsing and display only. Each command imports what it needs when it runs."""

import signal
import sys

__all__ = ["main"]

INTERRUPTED = 128 + signal.SIGINT


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 on refused input, with 2 on bad usage, or with 130 after Ctrl-C."""
    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    is_process = arguments is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if is_process:
            signal.signal(signal.SIGINT, interrupt)
        from nnkiln.cli.app import run_command

        if not is_interrupted:
            run_command(arguments)
    except BaseException as error:
        # A module that is interrupted while it loads may raise any error of its own instead.
        if not (is_interrupted or isinstance(error, KeyboardInterrupt)):
            raise
    finally:
        if is_process:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing is left to tidy up
    sys.exit(INTERRUPTED)
