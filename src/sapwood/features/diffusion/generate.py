"""Generates from a trained diffusion policy."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from sapwood.chat.template import Template
from sapwood.data.tasks import DataConfig, to_task
from sapwood.engines.base import Request
from sapwood.engines.generate import Location, complete, draw_seed, find_export
from sapwood.engines.model_runner import ModelRunner
from sapwood.features.diffusion.actor import DiffusionChatSetup
from sapwood.features.diffusion.config import DiffusionConfig
from sapwood.features.diffusion.engine import DiffusionEngine
from sapwood.features.diffusion.files import SETTINGS, MaskedFiles
from sapwood.features.diffusion.policy import DiffusionPolicy
from sapwood.models.export_settings import reading_settings
from sapwood.rollout.config import RolloutConfig
from sapwood.settings import parse
from sapwood.utils.hardware import choose_device


class DiffusionModel:
    """The model in `folder`, which is a run or an export. It samples as it was trained to."""

    def __init__(self, folder: Location, *, device: str = "auto", trust_remote_code: bool = False) -> None:
        folder = find_export(folder)
        with reading_settings(folder / SETTINGS, "diffusion") as settings:
            config = parse(DiffusionConfig, settings["diffusion"], "diffusion")
            rollout = parse(RolloutConfig, settings["rollout"], "rollout")
            self._data = parse(DataConfig, settings["data"], "data")
        files = MaskedFiles.read(str(folder.absolute()), trust_remote_code)
        template = Template(files.tokenizer, files.eos_ids, rollout.template_options)
        self._chat = DiffusionChatSetup(template, rollout, self._data.chat)
        policy = DiffusionPolicy(files, choose_device(device), config=config)
        self._engine = DiffusionEngine(ModelRunner(policy.model, policy.dtype, own_weights=False), 1, config)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | Mapping[str, Any],
        *,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> str:
        """The reply to a text, to messages, or to a row like those that it was trained on."""
        if isinstance(prompt, Mapping):
            task = to_task("the row", prompt, self._data)
        else:
            task = to_task("the prompt", {"prompt": prompt}, self._data.model_copy(update={"prompt": None}))
        chat, template = self._chat, self._chat.template
        chat.check_prompts([(task, [])])
        # The order is random too, so without a seed a greedy reply keeps to one.
        seed = draw_seed(0 if seed is None and not temperature else seed)
        ids = np.array(chat.prompt_ids(task.messages, []), np.int32)
        reply = complete(
            self._engine, Request(ids, chat.decisions_per_turn, temperature, seed), template.decode
        )
        said = takewhile(lambda token: token not in chat.format.stop_ids, reply.tokens.tolist())
        return template.decode([*said]).strip()
