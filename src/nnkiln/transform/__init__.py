"""Graph to graph: all that changes a model before it is lowered or saved. Private.

`rewriting` is the rewriter for whatever replaces operators, and its rules build with `values` and `loops`. The steps
that come before a run keep the indices of operators and tensors, which errors and profiles name, and so edit in place:
`mending`, `exposing`, `tensor_lists` and `specialize`. `economy` edits the nodes that those leave.
"""
