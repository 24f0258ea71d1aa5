"""Compiled networks: placement, shape specialisation and state. Private, but for what `nnkiln` re-exports."""

from nnkiln.runtime.custom import custom_operator
from nnkiln.runtime.network import Network, compile, engine_of
from nnkiln.runtime.placement import FallbackWarning

__all__ = ["FallbackWarning", "Network", "compile", "custom_operator", "engine_of"]
