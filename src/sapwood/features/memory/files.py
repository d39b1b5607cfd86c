"""Saves and loads a memory's writer and readers, beside the model or LoRA adapter that they belong to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sapwood.errors import BadInput
from sapwood.features.memory.associative import AssociativeSlots
from sapwood.features.memory.layers import Shape
from sapwood.features.memory.slots import Slots
from sapwood.models.export_settings import reading_settings, write_settings

WEIGHTS = "memory.safetensors"
SETTINGS = "memory.json"

Memory = Slots | AssociativeSlots
KINDS: dict[str, type[Memory]] = {"gated": Slots, "associative": AssociativeSlots}


def save_memory_weights(slots: Memory, folder: Path, settings: Mapping[str, Any]) -> None:
    """Writes the weights of the writer and readers, and a JSON file with their shape and `settings`."""
    save_file({name: weight.cpu() for name, weight in slots.state_dict().items()}, folder / WEIGHTS)
    write_settings(folder / SETTINGS, {**slots.shape._asdict(), **settings})


def read_settings(folder: Path) -> tuple[Shape, dict[str, Any]]:
    """Returns the shape of the memory that is saved in the folder, and all of its saved settings."""
    with reading_settings(folder / SETTINGS, "memory") as settings:
        usual = KINDS[settings.get("kind", "gated")].default_shape  # The first release wrote no kind.
        slots, width, reads = (int(settings[key]) for key in ("slots", "width", "reads"))
        return Shape(slots, width, reads, usual.kind), settings


def load_memory_weights(slots: Memory, folder: Path) -> None:
    """Loads the saved weights of the writer and readers into `slots`."""
    try:
        slots.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise BadInput(f"{folder / WEIGHTS}: cannot be loaded: {error}") from None
