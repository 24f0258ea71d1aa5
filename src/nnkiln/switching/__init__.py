"""Runs programs that import LiteRT on nnkiln, unedited. A switched Python loads this as it starts."""
