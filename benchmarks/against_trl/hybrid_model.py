"""A small model of Qwen3.5's shape, with random weights."""

from pathlib import Path

VOCABULARY = 49152


def save_hybrid_model(folder: Path) -> None:
    """Saves the model and its tokenizer. It has three layers of linear attention to each of full attention.

    The sizes of the heads are Qwen3.5's own.
    """
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({"<end>": 0} | {f"w{i}": i for i in range(1, VOCABULARY)}, "w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template
    ).save_pretrained(folder)
    config = transformers.Qwen3_5TextConfig(
        hidden_size=768,
        intermediate_size=2304,
        num_hidden_layers=12,
        layer_types=["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 3,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
