"""Tiny random models of current families, as their makers publish them."""

import copy
import json

import torch
import transformers

from support import tiny

SHAPE = tiny.SHAPE
SWITCH = 16  # the original context of the longrope models
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 4.0, 8.0, 16.0],
    "original_max_position_embeddings": SWITCH,
}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {
    **SHAPE,
    "num_hidden_layers": 4,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 261,
    "final_logit_softcapping": 3.0,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_QWEN3_5 = {
    **SHAPE,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {**_MROPE, "partial_rotary_factor": 1.0},
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = {
    **SHAPE,
    **_EXPERTS,
    "num_key_value_heads": 4,
    "head_dim": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "n_routed_experts": 4,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LLAMA4 = {**SHAPE, "num_local_experts": 4, "intermediate_size_mlp": 48, "attention_chunk_size": 6}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 16}

TEXT = {
    "gemma4_text": _GEMMA4,
    "gemma4_moe": {
        **_GEMMA4,
        "model_type": "gemma4_text",
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "phi3": {**SHAPE, "rope_parameters": LONGROPE, "original_max_position_embeddings": SWITCH},
    "phimoe": {
        **SHAPE,
        "num_local_experts": 4,
        "rope_parameters": {**LONGROPE, "short_mscale": 1.1, "long_mscale": 1.4},
    },
    "qwen3_moe": {**SHAPE, **_EXPERTS, "num_experts": 4},
    "mixtral": {**SHAPE, "num_local_experts": 4},
    "gpt_oss": {**SHAPE, **_WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _LATENT,
    "glm4_moe": {**SHAPE, **_EXPERTS, "n_routed_experts": 4},
    "granitemoe": {**SHAPE, "num_local_experts": 4, "logits_scaling": 2.0},
    "olmo3": {**SHAPE, **_WINDOWS},
    "smollm3": {**SHAPE, "no_rope_layer_interval": 2},
    "ministral3": {**SHAPE, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.5}},
    "lfm2": {**SHAPE, "layer_types": ["conv", "full_attention"]},
}

_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {**_VIT, "image_size": 8, "patch_size": 4}
_QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
_QWEN3_VIT = {**_QWEN_VIT, "out_hidden_size": 32, "num_position_embeddings": 4}
# The language model, the vision tower and the rest of the config.
IMAGE_AND_TEXT = {
    "gemma3": ({**SHAPE, **_WINDOWS}, _PATCHES, {"mm_tokens_per_image": 4}),
    "gemma4": (_GEMMA4, {**_VIT, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}, {}),
    "qwen3_5": (_QWEN3_5, _QWEN3_VIT, {}),
    "qwen3_vl": ({**SHAPE, "rope_parameters": _MROPE}, {**_QWEN3_VIT, "deepstack_visual_indexes": [0]}, {}),
    "qwen2_5_vl": ({**SHAPE, "rope_parameters": _MROPE}, {**_QWEN_VIT, "out_hidden_size": 32}, {}),
    "mistral3": (
        {**SHAPE, "model_type": "mistral"},
        {**_PATCHES, "model_type": "pixtral", "head_dim": 8},
        {},
    ),
    "llama4": (
        _LLAMA4,
        {**_PATCHES, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        {},
    ),
}
PLAIN_BATCHES = {"llama4"}
PROCESSOR_FILES = {
    "preprocessor_config.json": {"size": {"height": 8, "width": 8}},
    "video_preprocessor_config.json": {"fps": 2},
    "processor_config.json": {"image_seq_length": 4},
    "chat_template.json": {"chat_template": tiny.CHATML},
}


def auto_class(family):
    if family in IMAGE_AND_TEXT:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save_family(folder, family, dtype=torch.float32, **changes):
    """An image-and-text model has its chat template in its processor's files alone."""
    words = tiny.tokenizer(None if family in IMAGE_AND_TEXT else tiny.CHATML)
    text = {"vocab_size": len(words), "max_position_embeddings": 1024, "initializer_range": 0.1}
    text |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.END, "pad_token_id": tiny.BOS}
    if family in IMAGE_AND_TEXT:
        own, vision, rest = IMAGE_AND_TEXT[family]
        settings = {"text_config": text | own | changes, "vision_config": vision, **rest}
    else:
        settings = text | TEXT[family] | changes
    config = transformers.AutoConfig.for_model(**copy.deepcopy({"model_type": family, **settings}))
    torch.manual_seed(0)
    auto_class(family).from_config(config, dtype=dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    if family in IMAGE_AND_TEXT:
        for name, content in PROCESSOR_FILES.items():
            (folder / name).write_text(json.dumps(content))
    return folder


def plain_model(folder, family):
    return auto_class(family).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()
