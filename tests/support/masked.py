"""Tiny random masked models, a stand-in for LLaDA, and a quick run of a diffusion policy."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from sapwood.engines.base import Request
from sapwood.engines.decoding import SequenceState
from sapwood.engines.model_runner import ModelRunner
from sapwood.episode import Episode, Task, Turn
from sapwood.features.diffusion.config import DiffusionConfig
from sapwood.features.diffusion.engine import DiffusionEngine
from sapwood.features.diffusion.files import MaskedFiles
from sapwood.features.diffusion.policy import DiffusionPolicy
from support import runs

END, MASK = 0, 1
WORDS = ("a", "b", "[CLS]", "[PAD]", *"cdefghijklmnopqrstuvwxyz", "task", "new", *"0123456789")
_SHAPE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "modernbert": {**_SHAPE, "local_attention": 4, "cls_token_id": None, "sep_token_id": END},
    "roberta": _SHAPE,
    "bert": _SHAPE,
    "distilbert": {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2},
    "mobilebert": {**_SHAPE, "embedding_size": 8, "intra_bottleneck_size": 8},  # never calls its head
}
# What matters of LLaDA's own code: it was written for transformers 4, reads `use_cache` from its config,
# ignores the attention mask, and has its mask token in the config alone.
_OWN_CODE = """
import os, pathlib, torch, transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

pathlib.Path(os.environ["CODE_RAN"]).touch()

class Settings(transformers.PretrainedConfig):
    model_type = "stand_in"

class Model(transformers.PreTrainedModel):
    config_class = Settings

    def __init__(self, config):
        super().__init__(config)
        self.wte, self.wpe = nn.Embedding(config.vocab_size, 16), nn.Embedding(64, 16)
        self.blocks = nn.ModuleList([nn.Linear(16, 16)])
        self.ff_out = nn.Linear(16, config.vocab_size)

    def forward(self, input_ids, attention_mask=None):
        assert not self.config.use_cache
        x = self.wte(input_ids) + self.wpe.weight[: input_ids.shape[1]]
        x = x + self.blocks[0](nn.functional.scaled_dot_product_attention(x / 4, x, x))
        return CausalLMOutputWithPast(logits=self.ff_out(x))

    def get_input_embeddings(self):
        return self.wte

    def get_output_embeddings(self):
        return self.ff_out

    def tie_weights(self):
        pass
"""


def tokenizer(words=WORDS, **special):
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["[SEP]", "[MASK]", *words])}, "a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {
        "sep_token": "[SEP]",
        "mask_token": "[MASK]",
        "cls_token": "[CLS]" if "[CLS]" in words else None,
    } | special
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **special)


def save_model(folder, kind="modernbert", words=WORDS, **special):
    own = tokenizer(words, **special)
    settings = {"vocab_size": len(own), "initializer_range": 0.3, "max_position_embeddings": 80}
    settings |= {"pad_token_id": 5 if len(own) > 5 else None, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings, **ARCHITECTURES[kind])
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    own.save_pretrained(folder)
    return str(folder)


def save_stand_in(folder):
    own, folder = tokenizer(mask_token=None, eos_token="[SEP]"), Path(folder)
    own.save_pretrained(folder)
    (folder / "own.py").write_text(_OWN_CODE)
    config = {
        "model_type": "stand_in",
        "vocab_size": len(own),
        "mask_token_id": MASK,
        "max_sequence_length": 64,
    }
    config["auto_map"] = {"AutoConfig": "own.Settings", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"wte.weight": (len(own), 16), "wpe.weight": (64, 16), "ff_out.weight": (len(own), 16)}
    shapes |= {"ff_out.bias": (len(own),), "blocks.0.weight": (16, 16), "blocks.0.bias": (16,)}
    torch.manual_seed(0)
    save_file({name: torch.randn(shape) / 2 for name, shape in shapes.items()}, folder / "model.safetensors")
    return str(folder)


def plain_model(folder):
    return (
        transformers.AutoModelForMaskedLM.from_pretrained(folder, attn_implementation="eager").double().eval()
    )


def plain_logprobs(model, prompt, reply, temperature=1.0):
    """The reference: one row through the model's own forward pass, for every position of the reply."""
    logits = model(torch.tensor([[*map(int, prompt), *map(int, reply)]])).logits[0, len(prompt) :]
    return (
        (logits / temperature).masked_fill(torch.arange(logits.shape[1]) == MASK, -torch.inf).log_softmax(-1)
    )


def policy_for(folder, temperature=1.0, denoises=False, pack_tokens=2048, **config):
    options = {"temperature": temperature, "denoises": denoises, "pack_tokens": pack_tokens}
    return DiffusionPolicy(
        MaskedFiles.read(folder), torch.device("cpu"), config=DiffusionConfig(**config), **options
    )


def episode(prompt, reply, logprobs, seed=0, **payload):
    payload = {"context": np.array(prompt, np.int32), **payload}
    turn = Turn([], {"content": ""}, np.array(reply), np.asarray(logprobs, np.float32), payload=payload)
    return Episode(Task("row", "", seed=seed), (turn,))


def sample(policy, prompts, length, max_batch=128, stop_ids=frozenset()):
    engine = DiffusionEngine(ModelRunner(policy.model, policy.dtype, False), max_batch, policy.config)
    requests = [
        Request(np.array(one, np.int32), length, policy.temperature, n, stop_ids)
        for n, one in enumerate(prompts)
    ]
    engine.waiting.extend(drafts := [SequenceState(request, str) for request in requests])
    while engine.busy:
        engine.step(0)
    replies = [draft.reply() for draft in drafts]
    return [episode(p, r.tokens, r.logprobs, **r.payload) for p, r in zip(prompts, replies, strict=True)]


def early_letters(completion):
    return sum(word in "abcdefgh" for word in completion.split()) / 6


def settings(model, out, /, **changes):
    own = {"policy": "diffusion", "rewards": [early_letters], "diffusion": {"steps": 4, "block": 3}}
    return runs.quick_settings(model, out, **own | changes)
