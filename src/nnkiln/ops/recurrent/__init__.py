"""Recurrent cells. Each is written once, in a small algebra that both NumPy and the compiler can carry out."""
