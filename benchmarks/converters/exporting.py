"""`litert-torch export_hf`, with the repairs that 0.10.0 needs under transformers 5."""

import os
import sys
import types

from ai_edge_litert import schema_py_generated

os.environ["USE_HUB_KERNELS"] = "0"
sys.modules["kernels"] = None  # its wrappers cannot be traced
# The exporter asks TensorFlow for the TFLite schema, and for nothing else.
_schema = types.ModuleType("tensorflow.lite.python")
_schema.schema_py_generated = schema_py_generated
sys.modules[_schema.__name__] = _schema

from litert_torch.generative.export_hf.export import export  # noqa: E402

__all__ = ["export"]

if __name__ == "__main__":
    import fire

    fire.Fire(export)
