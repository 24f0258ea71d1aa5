"""The `nnkiln` command: argument parsing and display only. Each command imports what it needs when it runs."""

from nnkiln.cli.app import main

__all__ = ["main"]
