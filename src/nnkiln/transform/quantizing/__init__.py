"""From a float graph, and what was observed of its tensors, to a quantised one. Nothing here runs a model."""
