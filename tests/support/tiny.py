"""Tiny random models with a byte-level tokenizer, built on the spot."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL = ["<|bos|>", "<|start|>", "<|end|>"]
BOS, START, END = 0, 1, 2

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
ARCHITECTURES = {
    "llama": ("llama", SHAPE),
    "qwen3": ("qwen3", {**SHAPE, "tie_word_embeddings": True}),
    "experts": (
        "qwen3_moe",
        {**SHAPE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gemma": (
        "gemma2",
        {**SHAPE, "sliding_window": 5, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    ),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "resid_pdrop": 0.1, "attn_pdrop": 0.1}),
    "hybrid": (
        "qwen3_next",
        {
            **SHAPE,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "mlp_only_layers": [0, 1],
        },
    ),
    "logit_scale": ("cohere", {**SHAPE, "logit_scale": 0.5}),
    "head_bias": ("phi", SHAPE),
    "own_head": ("hyperclovax", {**SHAPE, "logits_scaling": 0.5}),  # It multiplies where Granite divides.
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
}


def tokenizer(template=CHATML, adds_bos=False):
    """Every byte is a token, and so are "th" and "the", which gives one text several spellings."""
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("t", "h"), ("th", "e")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(
            single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|bos|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=template,
    )


def save_model(folder, architecture="llama", seed=0, dtype=torch.float32, template=CHATML, **changes):
    kind, shape = ARCHITECTURES[architecture]
    words = tokenizer(template)
    settings = {"vocab_size": len(words), "max_position_embeddings": 1024, "initializer_range": 0.1}
    settings |= {"bos_token_id": BOS, "eos_token_id": END, "pad_token_id": None, **shape, **changes}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    ).eval()


def plain_logprobs(model, context, sampled, temperature=1.0, vocabulary=None):
    """The reference: one sequence through the model's own forward pass."""
    ids = torch.tensor([[*map(int, context), *map(int, sampled)]])
    logits = model(ids).logits[0, len(context) - 1 : -1, :vocabulary]
    return torch.log_softmax(logits / temperature, -1).gather(1, ids[0, len(context) :, None])[:, 0]
