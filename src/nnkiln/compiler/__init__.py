"""From a graph to a planned program: fold constants, lower to kernels, fuse, choose storage, plan memory. Private."""
