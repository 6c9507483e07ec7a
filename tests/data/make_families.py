"""Write tests/data/families from transformers. It needs torch: python -m tests.data.make_families

Each config leaves out what it can, so that the families' defaults are compared too.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.support import DATA, PROMPTS, STEPS, VOCABULARY, random_tensors

BASE = {
    "dtype": "float32",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 32}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
GEMMA = {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 24}
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
FACTORS = {"short_factor": [1 + n / 10 for n in range(6)], "long_factor": [1.0 + n for n in range(6)]}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}

CASES = {
    "llama": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_theta": 5e5,
        "rope_scaling": LLAMA_3 | ORIGINAL,
    },
    "llama_biased": {"model_type": "llama", "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
    | LINEAR,
    "mistral": {"model_type": "mistral", "sliding_window": 8},
    "mixtral": {"model_type": "mixtral"} | MIXTURE,
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "sliding_window": 8, "rope_scaling": {"type": "yarn", "factor": 16.0} | ORIGINAL},
    "qwen3_moe": {"model_type": "qwen3_moe", "num_experts": 12, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 2.0} | GEMMA,
    "gemma3": {"model_type": "gemma3_text", "sliding_window_pattern": 2} | GEMMA | LINEAR,
    "phi3": {"model_type": "phi3", "partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope"} | FACTORS}
    | ORIGINAL,
    "gpt_oss": {"model_type": "gpt_oss", "sliding_window": 8, "swiglu_limit": 1.5} | MIXTURE,
}


def make(name, config):
    multimodal = config["model_type"] == "gemma3"
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    with tempfile.TemporaryDirectory() as scratch:
        file, weights = Path(scratch, "config.json"), Path(scratch, "model.safetensors")
        file.write_text(json.dumps(config))
        auto.from_config(transformers.AutoConfig.from_pretrained(scratch)).save_pretrained(scratch)
        newer = json.loads(file.read_text())
        shapes = {key: list(tensor.shape) for key, tensor in load_file(weights).items()}
        save_file(random_tensors(shapes), weights, {"format": "pt"})
        model = auto.from_pretrained(scratch, dtype=torch.float32, attn_implementation="eager").eval()
    logits = np.zeros((len(PROMPTS), STEPS, VOCABULARY), np.float32)
    for row, prompt in enumerate(PROMPTS):
        tokens = list(prompt)
        for step in range(STEPS):  # The whole sequence each time, so that no cache of theirs is involved.
            logits[row, step] = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()
            tokens.append(int(logits[row, step].argmax()))
    text = (p.numel() for key, p in model.named_parameters() if "vision" not in key and "projector" not in key)
    document = {"config": config, "as_transformers_saves_it": newer, "parameter_count": sum(text), "shapes": shapes}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    (DATA / "families" / f"{name}.json").write_text("{\n" + lines + "\n}\n")
    np.save(DATA / "families" / f"{name}.npy", logits)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name, case in CASES.items():
        whole = BASE | case
        if name == "gemma3":
            whole = {"model_type": "gemma3", "dtype": "float32", "text_config": whole, "vision_config": VISION}
            whole |= {"mm_tokens_per_image": 4}
        make(name, whole)
