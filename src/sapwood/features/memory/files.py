"""The read and write paths on disk, beside the model or the LoRA adapter that they belong to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sapwood.errors import BadInput
from sapwood.features.memory.slots import Shape, Slots
from sapwood.models.export_settings import reading_settings, write_settings

WEIGHTS, SETTINGS = "memory.safetensors", "memory.json"


def write_slots(slots: Slots, folder: Path, settings: Mapping[str, Any]) -> None:
    save_file({name: weight.cpu() for name, weight in slots.state_dict().items()}, folder / WEIGHTS)
    write_settings(folder / SETTINGS, {**slots.shape._asdict(), **settings})


def read_settings(folder: Path) -> tuple[Shape, dict[str, Any]]:
    with reading_settings(folder / SETTINGS, "memory") as settings:
        return Shape(*(int(settings[key]) for key in Shape._fields)), settings


def fill_slots(slots: Slots, folder: Path) -> None:
    try:
        slots.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise BadInput(f"{folder / WEIGHTS}: cannot be loaded: {error}") from None
