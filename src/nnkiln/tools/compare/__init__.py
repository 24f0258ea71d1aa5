"""Finds where two ways to compute the same thing part: two back ends, LiteRT, or two models. Private."""
