"""Write tests/data/families from transformers. It needs torch: python -m tests.data.make_families [CASE ...]

Each config leaves out what it can, so that the families' defaults are compared too.
"""

import json
import re
import sys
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
YARN = {"rope_scaling": {"type": "yarn", "factor": 16.0} | ORIGINAL}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}, "head_dim": 16}
QWEN_MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GROUPED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 40, "qk_nope_head_dim": 12, "v_head_dim": 20}
LATENT |= {"qk_rope_head_dim": 8} | GROUPED
SHARPENED = {"rope_scaling": YARN["rope_scaling"] | {"mscale": 0.9, "mscale_all_dim": 0.7}}
# With fewer heads, many scores would be zero, and torch breaks ties in no stated order.
INDEX = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 12}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
DELTA |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
SHARED = {"shared_expert_intermediate_size": 48}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 12, "n_groups": 2, "head_dim": 24}
GEMMA_4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "hidden_size_per_layer_input": 0}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
QWEN_VISION |= {"deepstack_visual_indexes": [], "num_position_embeddings": 4}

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
    "qwen3": {
        "model_type": "qwen3",
        "sliding_window": 8,
    }
    | YARN,
    "qwen3_moe": {"model_type": "qwen3_moe", "num_experts": 12, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 2.0} | GEMMA,
    "gemma3": {"model_type": "gemma3_text", "sliding_window_pattern": 2} | GEMMA | LINEAR,
    "phi3": {"model_type": "phi3", "partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope"} | FACTORS}
    | ORIGINAL,
    "gpt_oss": {"model_type": "gpt_oss", "sliding_window": 8, "swiglu_limit": 1.5} | MIXTURE,
    "gpt2": {"model_type": "gpt2", "n_inner": 96, "scale_attn_by_inverse_layer_idx": True},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8},
    "olmo2": {"model_type": "olmo2", "attention_bias": True},
    "olmo3": {"model_type": "olmo3", "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 16.0} | ORIGINAL},
    "granite": {"model_type": "granite", "embedding_multiplier": 3.0, "attention_multiplier": 0.2}
    | {"residual_multiplier": 0.4, "logits_scaling": 2.0},
    "mistral3": {"model_type": "mistral", "head_dim": 24, "sliding_window": None},
    "ministral3": {"model_type": "ministral3", "head_dim": 24}
    | {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e5, "factor": 16.0, "llama_4_scaling_beta": 0.3}
        | ORIGINAL
    },
    "qwen2_5_vl": {"model_type": "qwen2_5_vl_text", "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}},
    "qwen3_vl": {"model_type": "qwen3_vl_text", "attention_bias": True} | MROPE,
    "qwen3_vl_moe": {"model_type": "qwen3_vl_moe_text", "decoder_sparse_step": 2} | MROPE | QWEN_MIXTURE,
    "minimax_m2": {"model_type": "minimax_m2", "head_dim": 24, "partial_rotary_factor": 0.5} | MIXTURE,
    "glm4_moe": {"model_type": "glm4_moe", "use_qk_norm": True, "attention_bias": True, "head_dim": 24} | GROUPED,
    "llama4": {"model_type": "llama4_text", "head_dim": 16, "intermediate_size_mlp": 96, "attention_chunk_size": 24}
    | {"no_rope_layer_interval": 2, "floor_scale": 16, "attn_scale": 0.4, "interleave_moe_layer_step": 2}
    | {"rope_scaling": LLAMA_3 | ORIGINAL}
    | MIXTURE,
    "gemma4": {"model_type": "gemma4_text", "final_logit_softcapping": 3.0} | GEMMA_4,
    "gemma4_moe": {"model_type": "gemma4_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | GEMMA_4,
    "deepseek_v2": {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    | LATENT
    | SHARPENED
    | {"q_lora_rank": None},
    "deepseek_v3": {"model_type": "deepseek_v3", "n_shared_experts": 2} | LATENT | SHARPENED,
    "kimi_k25": {"model_type": "kimi_k2", "rope_interleave": False, "attention_bias": True}
    | LATENT
    | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False},
    "deepseek_v32": {"model_type": "deepseek_v32"} | LATENT | SHARPENED | INDEX,
    "glm_moe_dsa": {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"]} | LATENT | INDEX,
    "lfm2": {
        "model_type": "lfm2",
        "full_attn_idxs": [1],
        "conv_L_cache": 4,
        "conv_bias": True,
        "block_multiple_of": 32,
    },
    "qwen3_next": {"model_type": "qwen3_next", "norm_topk_prob": False} | DELTA | QWEN_MIXTURE | SHARED,
    "qwen3_5": {"model_type": "qwen3_5_text", "linear_conv_kernel_dim": 3} | DELTA,
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"} | DELTA | QWEN_MIXTURE | SHARED,
    "nemotron_h": {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*E", "num_hidden_layers": 4}
    | {"moe_shared_expert_intermediate_size": 48, "moe_latent_size": 24}
    | MAMBA
    | GROUPED,
}
# The `model_type` and the other settings of a multimodal config around a case.
AROUND = {
    "gemma3": ("gemma3", {"vision_config": VISION, "mm_tokens_per_image": 4}),
    "mistral3": ("mistral3", {"vision_config": VISION | {"model_type": "pixtral"}, "tie_word_embeddings": False}),
    "qwen2_5_vl": ("qwen2_5_vl", {"vision_config": QWEN_VISION}),
    "qwen3_vl": ("qwen3_vl", {"vision_config": QWEN_VISION}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {"vision_config": QWEN_VISION}),
    "qwen3_5": ("qwen3_5", {"vision_config": QWEN_VISION}),
    "gemma4_moe": ("gemma4", {}),
    "kimi_k25": ("kimi_k25", {"vision_config": VISION, "tie_word_embeddings": False}),
}


def greedy_logits(model, prompts):
    logits = np.zeros((len(prompts), STEPS, VOCABULARY), np.float32)
    for row, prompt in enumerate(prompts):
        tokens = list(prompt)
        for step in range(STEPS):  # The whole sequence each time, so that no cache of theirs is involved.
            logits[row, step] = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()
            tokens.append(int(logits[row, step].argmax()))
    return logits


def make(name, config):
    auto = transformers.AutoModelForImageTextToText if name in AROUND else transformers.AutoModelForCausalLM
    with tempfile.TemporaryDirectory() as scratch:
        file, weights = Path(scratch, "config.json"), Path(scratch, "model.safetensors")
        file.write_text(json.dumps(config))
        auto.from_config(transformers.AutoConfig.from_pretrained(scratch)).save_pretrained(scratch)
        newer = json.loads(file.read_text())
        shapes = {key: list(tensor.shape) for key, tensor in load_file(weights).items()}
        save_file(random_tensors(shapes), weights, {"format": "pt"})
        model = auto.from_pretrained(scratch, dtype=torch.float32, attn_implementation="eager").eval()
    text = (p.numel() for key, p in model.named_parameters() if not re.search("vision|visual|projector", key))
    document = {"config": config, "as_transformers_saves_it": newer, "parameter_count": sum(text), "shapes": shapes}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    (DATA / "families" / f"{name}.json").write_text("{\n" + lines + "\n}\n")
    np.save(DATA / "families" / f"{name}.npy", greedy_logits(model, PROMPTS))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        whole = BASE | CASES[name]
        if name in AROUND:
            whole = {"model_type": AROUND[name][0], "dtype": "float32", "text_config": whole} | AROUND[name][1]
        make(name, whole)
