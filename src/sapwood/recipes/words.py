"""A tokenizer for the small new models of the bundled recipes."""

from collections.abc import Iterable
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def word_tokenizer(texts: Iterable[str], prefix_space: bool = False, **options: str) -> Any:
    """Each word of the texts is one token, and any other is spelt in bytes. Special tokens come first."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(text)}
    special = [token for key, token in options.items() if key.endswith("_token")]
    tokens = [*special, *sorted({*splitter.alphabet(), *words})]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [], ignore_merges=True))
    core.pre_tokenizer, core.decoder = splitter, decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options)
