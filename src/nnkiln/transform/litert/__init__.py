"""Rewrites a model so that the format's own runtime can run it: stock LiteRT for TFLite.

nnkiln's operators take more than LiteRT's do, and Circle and NNAPI add some of their own. Rules spell those out in
builtins. A model that needs no rule stays exactly as it is.
"""
