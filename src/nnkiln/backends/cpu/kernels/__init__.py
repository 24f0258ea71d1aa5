"""One generator for each kind of kernel."""
