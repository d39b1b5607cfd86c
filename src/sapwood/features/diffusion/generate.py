"""The public class that generates text from a trained diffusion policy."""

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
    """Loads a trained diffusion policy from a run folder or an export, and generates from it.

    It builds prompts and unmasks tokens with the settings that it was trained with.

    Example:
        model = sapwood.DiffusionModel("runs/diffusion")
        print(model.generate({"triples": [["Ada", "born in", "Lyon"], ["Ada", "plays", "oboe"]]}))
    """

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
        runner = ModelRunner(policy.model, policy.dtype, own_weights=False)
        self._engine = DiffusionEngine(runner, max_batch=1, config=config)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | Mapping[str, Any],
        *,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> str:
        """Returns the completion for a text, a list of messages, or a row like those in the training data.

        Decoding is greedy unless `temperature` is above 0. A `seed` makes a sample repeatable.
        """
        if isinstance(prompt, Mapping):
            task = to_task("the row", prompt, self._data)
        else:
            task = to_task("the prompt", {"prompt": prompt}, self._data.model_copy(update={"prompt": None}))
        chat = self._chat
        template = self._chat.template
        chat.check_prompts([(task, [])])
        # The unmasking order can be random too, so greedy decoding needs a fixed seed in order to repeat.
        if seed is None and not temperature:
            seed = 0
        prompt_ids = np.array(chat.prompt_ids(task.messages, []), np.int32)
        request = Request(
            prompt_ids, chat.max_turn_tokens, temperature, draw_seed(seed), chat.format.stop_ids
        )
        generation = complete(self._engine, request, template.decode)
        before_stop = takewhile(lambda token: token not in chat.format.stop_ids, generation.tokens.tolist())
        return template.decode(list(before_stop)).strip()
