"""Adds to an export what a deployment needs to behave as training did: its stop tokens and its tools."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sapwood.rollout.chat import ChatSetup
from sapwood.runs.files import read_json


def add_chat_files(folder: Path, chat: ChatSetup, tools: Sequence[Any]) -> list[str]:
    """Writes the stop token ids and the tools' schemas into an export. Returns lines for the model card."""
    stop_ids = sorted(chat.format.stop_ids)
    if (path := folder / "generation_config.json").exists():
        _add_eos_ids(path, stop_ids)
    lines = [f"- A reply ended at these token ids: `{stop_ids}`."]
    # Stop strings stay out of the generation config, where they would make `generate` require a tokenizer.
    if strings := [*chat.config.stop, *chat.format.stop_strings(tools)]:
        lines.append(f"- It also ended at these strings, to pass as `stop_strings`: `{json.dumps(strings)}`.")
    if options := chat.config.template_options:
        lines.append(f"- The chat template was given these options: `{json.dumps(options)}`.")
    if tools:
        _write_json(folder / "tools.json", tools)
        if chat.format.has_native_calls:
            usage = "Pass them to `apply_chat_template` as `tools`."
        else:
            usage = "The template has no form for calls, so the prompt explained them as tags."
        lines.append(f"- `tools.json` holds the tools' schemas. {usage}")
    return ["## Generation", "", *lines, ""]


def _add_eos_ids(path: Path, stop_ids: Sequence[int]) -> None:
    """Adds to a generation config's `eos_token_id` those of `stop_ids` that it lacks."""
    settings = read_json(path)
    eos_ids = settings.get("eos_token_id")
    if eos_ids is None:
        eos_ids = []
    elif not isinstance(eos_ids, list):
        eos_ids = [eos_ids]
    if missing := [token_id for token_id in stop_ids if token_id not in eos_ids]:
        _write_json(path, settings | {"eos_token_id": [*eos_ids, *missing], "_from_model_config": False})


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
