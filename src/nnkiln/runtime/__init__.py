"""Compiled networks: placement, shape specialisation and state. Private, but for what `nnkiln` re-exports."""

from nnkiln.runtime.network import Network, compile

__all__ = ["Network", "compile"]
