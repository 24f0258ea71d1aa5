"""Bounds on what a file may ask for, set well above what real models need, so that a hostile one is refused quickly."""

MAX_RANK = 16  # NumPy broadcasts 32 axes at most, and some operators split each of theirs in two
MAX_TENSOR_BYTES = 1 << 34  # decoded
MAX_COMPILED_ELEMENTS = (1 << 31) - 1  # of any buffer that generated code indexes, which it does with 32 bits
MAX_OPERATORS = 250_000  # in the file, and in any one subgraph with its callees written out
MAX_LIST_ITEMS = 1_000_000  # of a file's tensors, buffers, subgraphs and the like
MAX_SUBGRAPH_NESTING = 64
MAX_INITIALIZATION_SECONDS = 30.0  # of CALL_ONCE, which runs while a model is compiled
MAX_LATE_COMPILE_SECONDS = 60.0  # that a compile goes on for after the run that wanted it has timed out
MAX_EMBEDDED_BYTES = 1 << 30  # of the files embedded in a model, unpacked
MAX_PACKAGE_RATIO = 200  # of a zipped model's unpacked size to its archive's, once it is past MAX_EMBEDDED_BYTES
MAX_BUNDLE_PARTS = 1_000  # and of a package's models
MAX_SETTINGS_BYTES = 1 << 20  # of a bundle's stop tokens, template and the like
MAX_TOKENIZER_BYTES = 1 << 28  # unpacked
MAX_TEMPLATE_SECONDS = 5.0
MAX_TEMPLATE_CHARACTERS = 1 << 20  # that a chat template adds to the messages
MAX_TEMPLATE_BYTES = 1 << 30  # of the process that fills it in
MAX_IMAGE_PIXELS = 1 << 27
