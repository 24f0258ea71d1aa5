"""Printers of kernels that know no machine. Private."""
