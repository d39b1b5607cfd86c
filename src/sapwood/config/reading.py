"""Reads a recipe from a TOML file, with overrides from the command line or from Python."""

import contextlib
import copy
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sapwood.config.paths import Table, make_absolute, with_data_table
from sapwood.config.recipe import Recipe
from sapwood.config.record import closest_to_record
from sapwood.errors import BadInput
from sapwood.recipes import bundled, earlier_versions
from sapwood.settings import nearest, parse
from sapwood.utils.text import redact

_STAGE_PREFIX = re.compile(r"((stages|mix)\.[^.]+\.(?=.))+")
# A reward's key, as in rewards.file.py:function.weight, has a dot that does not separate two keys.
_REWARD_KEY = re.compile(r"""(?P<table>(eval\.)?rewards)\.["']?(?P<reward>.+?:\w+)["']?(\.(?P<option>.+))?""")


class Override(NamedTuple):
    key: list[str]  # The parts of a dotted key.
    value: Any  # None removes the key, which brings back its default.


_NO_CHANGE = object()  # As a section's value, this adds the section if it is missing, and sets no key.


def read_recipe(
    source: str | os.PathLike[str] | None, overrides: Iterable[str] = (), **settings: Any
) -> Recipe:
    """Reads a file or a bundled recipe, and applies KEY=VALUE `overrides` and then `settings`.

    Paths in the file are relative to the file. Paths in overrides and settings are relative to the working
    folder.
    """
    changes = [*map(_parse_override, overrides), *_as_overrides(settings)]
    if source is None:
        return _with_overrides({}, changes, "")
    place = os.fspath(source)
    path = _find(place)
    recipe = _with_overrides(_read_file(path, path, changes), changes, place)
    recorded = Path(recipe.out or "", "recipe.toml")
    if path not in bundled().values() or not recorded.is_file():
        return recipe
    # A run that began with an earlier release's version of a bundled recipe goes on with that version.
    versions = [recipe]
    for earlier in earlier_versions(path.stem):
        with contextlib.suppress(BadInput):  # The overrides may fit only today's version.
            versions.append(_with_overrides(_read_file(earlier, path, changes), changes, place))
    return closest_to_record(versions, recorded)


def _with_overrides(table: Table, changes: list[Override], place: str) -> Recipe:
    written_stages, written_entries = _stages(table), _stages(table, "mix")
    for key, value in changes:
        if value is _NO_CHANGE:
            table.setdefault(key[0], {})
        elif key[0] == "stages" and len(key) > 2:
            _set_in_stage(table, _find_stage(table, key[1]), key[2:], value)
        elif key[0] == "mix" and len(key) > 2:
            _set_in_stage(table, _find_stage(table, key[1], "mix"), key[2:], value)
        else:
            _refuse_if_all_set(written_stages, key, "stage", "stages")
            _refuse_if_all_set(written_entries, key, "entry of the mix", "mix")
            _set(table, key, value)
    _drop_replaced_fraction(table, changes)
    if isinstance(table.get("stages"), dict):
        raise BadInput(
            f"{place or 'stages'}: each stage is a table of its own; write [[stages]], or give a list"
        )
    if isinstance(table.get("mix"), dict):
        raise BadInput(f"{place or 'mix'}: each entry is a table of its own; write [[mix]], or give a list")
    return parse(Recipe, make_absolute(table, Path.cwd()), place)


def for_stage(source: str | os.PathLike[str], overrides: Iterable[str], stage: int) -> list[str]:
    """Aims overrides at one stage, for a command that uses only that stage, so that they always apply."""
    count = len(_stages(_read_toml(_find(os.fspath(source)))))
    aimed = []
    for override in overrides:
        is_for_stage = count and _parse_override(override).key[0] in Recipe.stage_keys()
        aimed.append(f"stages.{stage % count}.{override}" if is_for_stage else override)
    return aimed


def read_last_stage(source: str, overrides: Iterable[str]) -> Recipe:
    return read_recipe(source, for_stage(source, overrides, -1)).each_stage()[-1]


def _read_file(file: Path, path: Path, changes: Iterable[Override]) -> Table:
    """Reads `file` as if it lay at `path`."""
    table = make_absolute(_read_toml(file), path.parent)
    if path.name == "recipe.toml" and path.with_name("manifest.json").is_file():
        table["out"] = str(path.parent)  # This is a run's own copy, and the run may have been moved.
    table.setdefault("out", str(Path("runs", path.stem).absolute()))
    if path in bundled().values() and any(change.key == ["data", "train"] for change in changes):
        # The bundled held-out sets belong to the tasks that are being replaced.
        for name in ("eval", "extra_eval"):
            table.get("data", {}).pop(name, None)
    return table


def _drop_replaced_fraction(table: Table, changes: list[Override]) -> None:
    """An override of `data.eval` takes the place of the share that the file holds out."""
    for key, value in changes:
        if key[-2:] != ["data", "eval"] or value is None:
            continue
        is_in_stage = key[0] in ("stages", "mix") and len(key) == 4
        data = (_find_stage(table, key[1], key[0]) if is_in_stage else table).get("data")
        is_overridden = any(change.key == [*key[:-1], "eval_fraction"] for change in changes)
        if isinstance(data, dict) and data.get("eval_fraction") and not is_overridden:
            del data["eval_fraction"]


def _find(source: str) -> Path:
    if Path(source).is_file():
        return Path(source).absolute()
    if source in bundled():
        return bundled()[source]
    raise BadInput(f"{source}: no such file, and no such bundled recipe; {nearest(source, bundled())}")


def _read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not a TOML recipe: {error}") from None


def _parse_override(text: str) -> Override:
    """Reads KEY=VALUE. The value is read as TOML if it can be, and otherwise it is text."""
    dotted, equals, written = text.partition("=")
    dotted = dotted.strip()
    if not equals or not dotted:
        raise BadInput(f"`{redact(text)}`: an override is KEY=VALUE, such as rollout.group_size=4")
    try:
        value = tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        value = None if written.lower() == "none" else written

    stage: list[str] = []
    if prefix := _STAGE_PREFIX.match(dotted):
        stage, dotted = prefix[0].split(".")[:-1], dotted[prefix.end() :]
    if reward := _REWARD_KEY.fullmatch(dotted):
        key = [*reward["table"].split("."), reward["reward"]]
        if reward["option"]:
            key.append(reward["option"])
    else:
        key = dotted.split(".")
    if _holds_text(key) and not isinstance(value, str | None):
        value = written  # So that out=2024 names a folder, and data.prompt={question} is a template.
    return Override([*stage, *key], value)


def _holds_text(key: list[str]) -> bool:
    if key in (["algorithm", "hint"], ["algorithm", "teacher_system"]):
        return True
    config_class = Recipe if len(key) == 1 else Recipe.section_class(key[0])
    field = config_class.model_fields.get(key[-1]) if config_class and len(key) <= 2 else None
    return field is not None and field.annotation == str | None


def _as_overrides(settings: Mapping[str, Any]) -> list[Override]:
    """A section that is given as a dict changes only the keys that it holds. Other values are replaced."""
    overrides = []
    for name, value in with_data_table(settings).items():
        if isinstance(value, dict) and Recipe.section_class(name):
            members = [Override([name, key], member) for key, member in value.items()]
            overrides += members or [Override([name], _NO_CHANGE)]
        else:
            overrides.append(Override([name], value))
    return overrides


def _stages(table: Table, key: str = "stages") -> list[Table]:
    """Returns the tables of the stages, or with `key`, of the mix's entries."""
    stages = table.get(key)
    return stages if isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages) else []


def _find_stage(table: Table, name_or_number: str, key: str = "stages") -> Table:
    by_name = {str(stage["name"]): stage for stage in _stages(table, key) if "name" in stage}
    known = by_name | {str(number): stage for number, stage in enumerate(_stages(table, key))}
    if name_or_number not in known:
        hint = nearest(name_or_number, known) if known else "there are none"
        raise BadInput(f"{key}.{name_or_number}: no such {'entry' if key == 'mix' else 'stage'}; {hint}")
    return known[name_or_number]


def _refuse_if_all_set(stages: list[Table], key: list[str], noun: str, prefix: str) -> None:
    def sets_key(stage: Table) -> bool:
        if len(key) > 1 and Recipe.section_class(key[0]) and isinstance(stage.get(key[0]), dict):
            return key[1] in stage[key[0]]
        return key[0] in stage

    if stages and all(map(sets_key, stages)):
        name = ".".join(key)
        raise BadInput(f"{name}: every {noun} sets its own, so this has no effect; set {prefix}.0.{name}")


def _set_in_stage(table: Table, stage: Table, key: list[str], value: Any) -> None:
    if key[0] == "mix" and len(key) > 2:  # A stage's mix replaces the recipe's, so it first gets a copy.
        stage.setdefault("mix", copy.deepcopy(table.get("mix", [])))
        _set_in_stage(table | stage, _find_stage(stage, key[1], "mix"), key[2:], value)
        return
    depth = 2 if Recipe.section_class(key[0]) else 1  # How many parts of the key name a setting.
    if len(key) <= depth:
        # In a stage, a missing key would inherit the recipe's value. Only "none" removes that.
        _set(stage, key, "none" if value is None else value)
        return

    # The key names one entry of a table, such as one reward. A stage's table replaces the recipe's, so the
    # stage first gets a copy of the recipe's. Another environment's options are not copied.
    in_stage, in_recipe = stage, table
    if depth == 2:
        in_stage, in_recipe = stage.setdefault(key[0], {}), table.get(key[0], {})
    has_other_env = key[0] == "env_options" and "env" in stage
    if isinstance(in_stage, dict) and isinstance(in_recipe, dict) and not has_other_env:
        setting = key[depth - 1]
        in_stage.setdefault(setting, copy.deepcopy(in_recipe.get(setting, {})))
        if in_stage[setting] == "none":
            in_stage[setting] = {}
    _set(stage, key, value)


def _set(table: Table, key: list[str], value: Any) -> None:
    """Sets a dotted key, making the tables on the way to it. A value of None removes the key."""
    for depth, part in enumerate(key):
        is_reward = depth > 0 and key[depth - 1] == "rewards"
        if is_reward:  # The file's own entry for that reward has been given an absolute path.
            part = next((known for known in table if str(known).endswith(f"{os.sep}{part}")), part)
        if depth == len(key) - 1:
            if value is None:
                table.pop(part, None)
            elif is_reward and isinstance(table.get(part), dict) and isinstance(value, int | float):
                table[part] = table[part] | {"weight": value}
            else:
                table[part] = value
            return
        if is_reward and isinstance(table.get(part), int | float):
            table[part] = {"weight": table[part]}
        table = table.setdefault(part, {})
        if not isinstance(table, dict):
            raise BadInput(f"{'.'.join(key)}: `{'.'.join(key[: depth + 1])}` is a value, not a section")
