"""Runs a judge or teacher model in this process, with transformers."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from sapwood.episode import Message
from sapwood.errors import BadInput
from sapwood.rewards.judge.backend import ClientConfig, Completion, TooLong, Usage
from sapwood.utils.background import in_thread


class LocalModel:
    """The backend for a model that has no `url`. It decodes greedily, one request at a time."""

    def __init__(self, config: ClientConfig, name: str) -> None:
        self._config = config
        self._lock = threading.Lock()
        subject = f"{name}: model `{config.model}`"
        device = "cuda" if torch.cuda.is_available() else "cpu"
        # Loading swaps torch's global defaults for a while, so it is done now and not beside the learner.
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(config.model)
            if not self._tokenizer.chat_template:
                raise ValueError("it has no chat template; use an instruction-tuned model")
            with torch.random.fork_rng(devices=[]):
                model, loading_info = AutoModelForCausalLM.from_pretrained(
                    config.model,
                    dtype="auto" if device == "cuda" else torch.float32,
                    use_safetensors=True,
                    output_loading_info=True,
                )
        except (OSError, ValueError) as error:
            raise BadInput(f"{subject} cannot be loaded (for a server, give `url`): {error}") from None
        if loading_info["missing_keys"]:
            raise BadInput(f"{subject} lacks weights, such as {min(loading_info['missing_keys'])}")
        self._model: Any = model.to(device).eval()
        eos_ids = model.generation_config.eos_token_id
        if not isinstance(eos_ids, list):
            eos_ids = [eos_ids]
        self._eos_ids = list({self._tokenizer.eos_token_id, *eos_ids} - {None})
        # The model's saved settings are replaced, because sampling would draw on torch's random state.
        model.generation_config = GenerationConfig(
            do_sample=False, max_new_tokens=config.max_tokens, eos_token_id=self._eos_ids, pad_token_id=0
        )
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.reserved_words: Sequence[str] = [
            word for word in self._tokenizer.get_added_vocab() if word.strip()
        ]

    def _encode(self, messages: Sequence[Message]) -> list[int]:
        render = self._tokenizer.apply_chat_template
        try:
            text = render(list(messages), add_generation_prompt=True, tokenize=False)
        except TemplateError:  # Some templates refuse a system message.
            merged = "\n\n".join(message["content"] for message in messages)
            text = render([{"role": "user", "content": merged}], add_generation_prompt=True, tokenize=False)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def prompt_tokens(self, messages: Sequence[Message]) -> int:
        return len(self._encode(messages))

    async def complete(self, messages: Sequence[Message]) -> Completion:
        """Generates a completion in a thread, which stops at its next token if this call is cancelled."""
        prompt = self._encode(messages)
        if self._context and len(prompt) + self._config.max_tokens > self._context:
            problem = (
                f"{len(prompt)} prompt tokens and `max_tokens` pass the model's context of {self._context}"
            )
            raise TooLong(problem)
        abandoned = threading.Event()
        try:
            ids = await in_thread(lambda: self._generate(prompt, abandoned))
        finally:
            abandoned.set()
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        cut_off = ids[-1] not in self._eos_ids
        return Completion(text, self._config.model, cut_off, Usage(len(prompt), len(ids)))

    def _generate(self, prompt: list[int], abandoned: threading.Event) -> list[int]:
        def should_stop(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([abandoned.is_set()], device=ids.device)

        with self._lock:
            inputs = torch.tensor([prompt], device=self._model.device)
            output = self._model.generate(
                inputs, attention_mask=torch.ones_like(inputs), stopping_criteria=[should_stop]
            )
        return output[0, len(prompt) :].tolist()

    async def close(self) -> None:
        """Waits for an abandoned forward pass to end, because exiting during one aborts the process."""
        if await in_thread(lambda: self._lock.acquire(timeout=self._config.timeout)):
            self._lock.release()
