"""Holds nothing but `sitecustomize`, as it goes on PYTHONPATH."""
