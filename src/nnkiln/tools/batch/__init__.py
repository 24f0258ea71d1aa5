"""Runs a model over a data set, on all cores or on a cluster, and survives being killed. Private."""
