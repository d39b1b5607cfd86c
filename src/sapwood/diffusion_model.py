"""Generates from a trained diffusion policy."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.config import parse
from sapwood.data.tasks import DataConfig, to_task
from sapwood.engines.base import Request
from sapwood.engines.decoding import Draft
from sapwood.engines.diffusion_engine import DiffusionEngine
from sapwood.engines.replica import Replica
from sapwood.errors import BadInput
from sapwood.hardware import choose_device
from sapwood.policies.diffusion.config import DiffusionConfig
from sapwood.policies.diffusion.files import SETTINGS, MaskedFiles
from sapwood.policies.diffusion.policy import DiffusionPolicy
from sapwood.rollout.canvas import Canvas
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.template import Template


class DiffusionModel:
    """The model in `folder`, which is a run or an export. It samples as it was trained to."""

    def __init__(
        self, folder: str | os.PathLike[str], *, device: str = "auto", trust_remote_code: bool = False
    ) -> None:
        folder = Path(folder, "model") if Path(folder, "model").is_dir() else Path(folder)
        place = str(folder / SETTINGS)
        try:
            settings = json.loads((folder / SETTINGS).read_bytes())
            if settings["format"] != 1:
                raise ValueError("it is from a later version of Sapwood")
            config = parse(DiffusionConfig, settings["diffusion"], place)
            rollout = parse(RolloutConfig, settings["rollout"], place)
            self._data = parse(DataConfig, settings["data"], place)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{place}: not the settings of a diffusion policy: {error}") from None
        files = MaskedFiles.read(str(folder.absolute()), trust_remote_code)
        template = Template(files.tokenizer, files.eos_ids, rollout.template_options)
        self._chat = Canvas(template, rollout, self._data.chat)
        policy = DiffusionPolicy(files, choose_device(device), config=config)
        self._engine = DiffusionEngine(Replica(policy.model, policy.dtype, own_weights=False), 1, config)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | Mapping[str, Any],
        *,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> str:
        """The reply to a text, to messages, or to a row like those that it was trained on."""
        if not temperature >= 0:
            raise BadInput(f"temperature: must not be negative (got {temperature})")
        if isinstance(prompt, Mapping):
            task = to_task("the row", prompt, self._data)
        else:
            task = to_task("the prompt", {"prompt": prompt}, self._data.model_copy(update={"prompt": None}))
        chat, template = self._chat, self._chat.template
        chat.check_prompts([(task, [])])
        # The order is random too, so without a seed a greedy reply keeps to one.
        seed = int(np.random.default_rng(0 if seed is None and not temperature else seed).integers(2**32))
        ids = np.array(chat.prompt_ids(task.messages, []), np.int32)
        draft = Draft(Request(ids, chat.decisions_per_turn, temperature, seed), template.decode)
        self._engine.waiting.append(draft)
        while self._engine.busy:
            self._engine.step(0)
        said = takewhile(lambda token: token not in template.stop_ids, draft.reply().tokens.tolist())
        return template.decode([*said]).strip()
