"""FlatBuffers to and from plain dictionaries, driven by a declared schema. Knows nothing of models."""
