"""Adds to an export what a deployment needs to behave as training did: its stop tokens and its tools."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sapwood.rollout.chat import ChatSetup
from sapwood.runs.files import read_json


def add_chat_files(folder: Path, chat: ChatSetup, tools: Sequence[Any]) -> list[str]:
    """Returns the lines that the model card should have about them."""
    stop_ids = sorted(chat.format.stop_ids)
    if (path := folder / "generation_config.json").exists():
        settings = read_json(path)
        listed = settings.get("eos_token_id")
        listed = listed if isinstance(listed, list) else [] if listed is None else [listed]
        if added := [id_ for id_ in stop_ids if id_ not in listed]:
            _write(path, settings | {"eos_token_id": [*listed, *added], "_from_model_config": False})
    lines = [f"- A reply ended at these token ids: `{stop_ids}`."]
    # Not in the generation config, where they would make `generate` fail unless it is given a tokenizer.
    if strings := [*chat.config.stop, *chat.format.stop_strings(tools)]:
        lines.append(f"- It also ended at these strings, to pass as `stop_strings`: `{json.dumps(strings)}`.")
    if options := chat.config.template_options:
        lines.append(f"- The chat template was given these options: `{json.dumps(options)}`.")
    if tools:
        _write(folder / "tools.json", tools)
        lines.append(
            "- `tools.json` holds the tools' schemas. Pass them to `apply_chat_template` as `tools`."
            if chat.format.has_native_calls
            else "- `tools.json` holds the tools' schemas. The template has no form for calls, so the prompt "
            "explained them as tags."
        )
    return ["## Generation", "", *lines, ""]


def _write(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
