"""Fuzzers and the random-graph tester. `python -m fuzz --help`, with tests/ on the path, runs them.

A target is a function that takes a case's number, makes that case from it, and returns a word for how far it got. Any
exception is a fault, as is a crash or a hang. So a number is all that it takes to repeat a fault.
"""
