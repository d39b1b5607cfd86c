"""The public class that holds a conversation with a trained memory policy."""

from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load, save

from sapwood.chat.template import Template
from sapwood.engines.generate import Location, complete, draw_seed, find_export
from sapwood.engines.model_runner import ModelRunner
from sapwood.errors import BadInput
from sapwood.features.memory.actor import MemoryChatSetup
from sapwood.features.memory.engine import MemoryEngine
from sapwood.features.memory.files import SETTINGS, read_settings
from sapwood.features.memory.policy import MemoryPolicy
from sapwood.features.memory.replay import Replay
from sapwood.models.files import ModelFiles
from sapwood.rollout.config import RolloutConfig
from sapwood.runs.files import write_whole
from sapwood.settings import parse
from sapwood.utils.hardware import choose_device


class MemoryChat:
    """Loads a trained memory policy from a run folder or an export, and holds one conversation with it.

    The model sees only the latest query. All that it knows of earlier ones is in a memory of fixed size.

    Example:
        chat = sapwood.MemoryChat("runs/memory")
        chat.tell("I left the key in the attic.")
        print(chat.reply("Where is the key?"))
        chat.save("monday.safetensors")
    """

    def __init__(self, folder: Location, *, device: str = "auto") -> None:
        folder = find_export(folder)
        shape, settings = read_settings(folder)
        files = ModelFiles.read(str(folder.absolute()))
        rollout = parse(RolloutConfig, settings["rollout"], str(folder / SETTINGS))
        template = Template(files.tokenizer, files.eos_ids, rollout.template_options)
        self._chat = MemoryChatSetup(template, rollout, settings["chat"])
        self._system = settings.get("system")
        self._policy = MemoryPolicy(files, choose_device(device), shape={}, chat=settings)
        runner = ModelRunner(self._policy.model, self._policy.dtype, own_weights=False)
        self._engine = MemoryEngine(runner, 1)
        self._memory = np.zeros((shape.slots, shape.width), np.float32)

    def reply(self, query: str, *, temperature: float = 0.0, seed: int | None = None) -> str:
        """Answers from the query and the memory, and then writes both query and answer to the memory."""
        chat = self._chat
        self._check_fits(query, "")
        prompt = chat.prompt(self._system, query)
        request = chat.request_with_memory(prompt, temperature, draw_seed(seed), memory=self._memory)
        generation = complete(self._engine, request, chat.template.tokenizer.decode)
        reply_ids = chat.reply_ids(generation)
        self._write(chat.interaction_ids(query, reply_ids))
        return chat.template.decode(reply_ids)

    def tell(self, query: str, answer: str = "") -> None:
        """Writes an interaction to the memory, and generates nothing."""
        self._check_fits(query, answer)
        self._write(self._chat.interaction_ids(query, self._chat.encode(answer)))

    def reset(self) -> None:
        """Empties the memory, which begins a new conversation."""
        self._memory = np.zeros_like(self._memory)

    def save(self, path: Location) -> None:
        """Writes the memory as a safetensors file, whose size never changes."""
        write_whole(Path(path), save({"memory": self._memory}))

    def restore(self, path: Location) -> None:
        """Replaces the memory with one that `save` wrote. Raises BadInput if it does not fit this model."""
        try:
            memory = load(Path(path).read_bytes())["memory"]
        except (OSError, SafetensorError, KeyError) as error:
            raise BadInput(f"{path}: not a saved memory: {error}") from None
        if memory.shape != self._memory.shape or not np.isfinite(memory).all():
            raise BadInput(f"{path}: not a memory of this model, whose slots are {self._memory.shape}")
        self._memory = memory.astype(np.float32)

    def _check_fits(self, query: str, answer: str) -> None:
        """Raises BadInput if the interaction is too long for the model's context."""
        texts = {"system": self._system, "user": query, "assistant": answer}
        messages = [{"role": role, "content": text} for role, text in texts.items() if text is not None]
        self._chat.check("chat", messages)

    @torch.no_grad()
    def _write(self, ids: tuple[int, ...]) -> None:
        replay = Replay()
        state = replay.write(replay.start(self._memory), [ids])
        self._memory = self._policy.model.remember(replay, [state])[0].cpu().numpy()
