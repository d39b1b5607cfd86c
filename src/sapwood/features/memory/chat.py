"""Chat with a trained memory policy."""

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
    """One conversation with the model in `folder`, which is a run or an export."""

    def __init__(self, folder: Location, *, device: str = "auto") -> None:
        folder = find_export(folder)
        shape, settings = read_settings(folder)
        files = ModelFiles.read(str(folder.absolute()))
        rollout = parse(RolloutConfig, settings["rollout"], str(folder / SETTINGS))
        template = Template(files.tokenizer, files.eos_ids, rollout.template_options)
        self._window, self._system = (
            MemoryChatSetup(template, rollout, settings["chat"]),
            settings.get("system"),
        )
        self._policy = policy = MemoryPolicy(files, choose_device(device), shape={}, chat=settings)
        self._engine = MemoryEngine(ModelRunner(policy.model, policy.dtype, own_weights=False), 1)
        self._memory = np.zeros((shape.slots, shape.width), np.float32)

    def reply(self, query: str, *, temperature: float = 0.0, seed: int | None = None) -> str:
        """Answers from the query and the memory, and then writes both query and answer to the memory."""
        window = self._window
        self._check(query, "")
        prompt = window.prompt(self._system, query)
        request = window.request_with_memory(prompt, temperature, draw_seed(seed), memory=self._memory)
        said = window.said(complete(self._engine, request, window.template.tokenizer.decode))
        self._write(window.written(query, said))
        return window.template.decode(said)

    def tell(self, query: str, answer: str = "") -> None:
        """Writes an interaction to the memory, and generates nothing."""
        self._check(query, answer)
        self._write(self._window.written(query, self._window.ids(answer)))

    def reset(self) -> None:
        self._memory = np.zeros_like(self._memory)

    def save(self, path: Location) -> None:
        """Writes the memory as a safetensors file, whose size never changes."""
        write_whole(Path(path), save({"memory": self._memory}))

    def restore(self, path: Location) -> None:
        try:
            memory = load(Path(path).read_bytes())["memory"]
        except (OSError, SafetensorError, KeyError) as error:
            raise BadInput(f"{path}: not a saved memory: {error}") from None
        if memory.shape != self._memory.shape or not np.isfinite(memory).all():
            raise BadInput(f"{path}: not a memory of this model, whose slots are {self._memory.shape}")
        self._memory = memory.astype(np.float32)

    def _check(self, query: str, answer: str) -> None:
        roles = {"system": self._system, "user": query, "assistant": answer}
        self._window.check(
            "chat", [{"role": role, "content": text} for role, text in roles.items() if text is not None]
        )

    @torch.no_grad()
    def _write(self, text: tuple[int, ...]) -> None:
        replay = Replay()
        state = replay.write(replay.start(self._memory), [text])
        self._memory = self._policy.model.remember(replay, [state])[0].cpu().numpy()
