"""Bounds on what a file may ask for, set well above what real models need, so that a hostile one is refused quickly."""

MAX_RANK = 32
MAX_TENSOR_BYTES = 1 << 34  # decoded
MAX_SUBGRAPH_NESTING = 64
MAX_EMBEDDED_BYTES = 1 << 30  # of the files embedded in a model, unpacked
MAX_PACKAGE_RATIO = 200  # of a zipped model's unpacked size to its archive's, once it is past MAX_EMBEDDED_BYTES
