"""Exports small language models with random weights, one for each form that the exporter can give them.

    from_language_shapes.py FOLDER [NAME...]

Beside each bundle go some token ids, and the logits that `transformers` gives after each of them.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from exporting import export

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, WINDOW = 90, 12
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.1}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 49152, "pad_token_id": 2}
_LLAMA = transformers.LlamaConfig(**_SIZES, tie_word_embeddings=True)
_QWEN2 = transformers.Qwen2Config(**_SIZES, tie_word_embeddings=True)
_QWEN3 = transformers.Qwen3Config(**_SIZES, head_dim=32, tie_word_embeddings=True)
_GEMMA = transformers.Gemma3TextConfig(
    **_SIZES, head_dim=32, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"]
)
_FUSED = {
    "use_sdpa_composite": True,
    "use_bool_mask": True,
}  # without the first, the exporter adds a bool mask as 0 or 1
FORMS = {
    "llama": (_LLAMA, {"prefill_lengths": [8, 32]}),
    "llama_caches": (_LLAMA, {"cache_lengths": [64, 128]}),
    "llama_magic": (_LLAMA, {"enable_gpu_dynamic_prefill": True, "enable_gpu_dynamic_cache": True}),
    "qwen2_transposed": (_QWEN2, {"k_ts_idx": 3, "v_ts_idx": 2, "use_jinja_template": False}),
    "qwen3_fused": (_QWEN3, _FUSED),
    "gemma": (_GEMMA, {"externalize_embedder": True, "single_token_embedder": True}),
    "gemma_ring": (_GEMMA, {**_FUSED, "sliding_window_ring_buffer_size": 24, "externalize_embedder": True}),
    "gemma_ring_float": (_GEMMA, {"use_sdpa_composite": True, "sliding_window_ring_buffer_size": 24}),
}


def make(name: str, folder: Path) -> None:
    config, options = FORMS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    ids = torch.randint(3, config.vocab_size, (1, TOKENS))
    ids[0, 40::17] = config.pad_token_id  # a chat holds these, where it is also the end of a turn
    with torch.no_grad():
        np.savez(folder / f"tiny_{name}.npz", ids=ids[0].numpy(), logits=model(ids).logits[0].numpy())
    with tempfile.TemporaryDirectory() as work:
        model.save_pretrained(work)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(work)
        export(work, work, quantization_recipe="", **{"prefill_lengths": [16], "cache_length": 128, **options})
        shutil.move(Path(work, "model.litertlm"), folder / f"tiny_{name}.litertlm")


if __name__ == "__main__":
    for name in sys.argv[2:] or FORMS:
        make(name, Path(sys.argv[1]))
