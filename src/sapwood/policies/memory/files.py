"""The read and write paths on disk, beside the model or the LoRA adapter that they belong to."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sapwood.errors import BadInput
from sapwood.policies.memory.slots import Shape, Slots

WEIGHTS, SETTINGS = "memory.safetensors", "memory.json"


def write_slots(slots: Slots, folder: Path, settings: Mapping[str, Any]) -> None:
    save_file({name: weight.cpu() for name, weight in slots.state_dict().items()}, folder / WEIGHTS)
    text = json.dumps({"format": 1, **slots.shape._asdict(), **settings}, indent=1)
    (folder / SETTINGS).write_text(text, encoding="utf-8")


def read_settings(folder: Path) -> tuple[Shape, dict[str, Any]]:
    try:
        settings = json.loads((folder / SETTINGS).read_bytes())
        if settings["format"] != 1:
            raise ValueError("it is from a later version of Sapwood")
        return Shape(*(int(settings[key]) for key in Shape._fields)), settings
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{folder / SETTINGS}: not the settings of a memory policy: {error}") from None


def fill_slots(slots: Slots, folder: Path) -> None:
    try:
        slots.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise BadInput(f"{folder / WEIGHTS}: cannot be loaded: {error}") from None
