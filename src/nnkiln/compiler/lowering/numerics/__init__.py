"""Numerical algorithms as expressions and kernels, for the rules to build on."""
