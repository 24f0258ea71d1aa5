"""Filters for microcontrollers. They read tensors as stored, without a halo, and keep `compiler.overlap`'s order."""
