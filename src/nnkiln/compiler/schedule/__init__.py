"""How kernels are run: which are chained, and through what part of their tensors at a time."""
