"""Reads a recipe from TOML and overrides."""

import copy
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sapwood.config.recipe import Recipe
from sapwood.config.stages import KEYS, SECTIONS
from sapwood.data.file_lists import is_file_list, may_be_source
from sapwood.envs.catalog import source_options
from sapwood.errors import BadInput
from sapwood.recipes import bundled
from sapwood.settings import nearest, parse
from sapwood.utils.text import redact
from sapwood.utils.usercode import split_reference

Table = dict[str, Any]

PYTHON_OBJECT = "<from Python>"
_REWARD_KEY = re.compile(r"""((?:eval\.)?rewards)\.["']?(.+?:\w+)["']?(?:\.(.+))?""")
_TEXT_KEYS = {"model", "out", "data.prompt", "data.answer", "data.system", "data.split_by", "log.wandb"}


def read_recipe(
    source: str | os.PathLike[str] | None, overrides: Iterable[str] = (), **settings: Any
) -> Recipe:
    """Paths in a file are relative to it, and those in overrides and settings to the working folder."""
    table, place = {}, ""
    changes = [*map(_parse_override, overrides), *_flatten(settings)]
    if source is not None:
        path = _find(os.fspath(source))
        table, place = _anchor(_read_toml(path), path.parent), os.fspath(source)
        if "out" not in table:
            table["out"] = str(Path("runs", path.stem).absolute())
        if path in bundled().values() and any(key == ["data", "train"] for key, _ in changes):
            for name in ("eval", "extra_eval"):  # they belong to the tasks that are being replaced
                table.get("data", {}).pop(name, None)
    written = _stages(table)
    for key, value in changes:
        if key[0] == "stages" and len(key) > 2:
            _set_in_stage(table, _stage(table, key[1]), key[2:], value)
        else:
            _refuse_if_overridden(written, key)
            _set(table, key, value)
    if isinstance(table.get("stages"), dict):
        raise BadInput(
            f"{place or 'stages'}: each stage is a table of its own; write [[stages]], or give a list"
        )
    return parse(Recipe, _anchor(table, Path.cwd()), place)


def for_stage(source: str | os.PathLike[str], overrides: Iterable[str], stage: int) -> list[str]:
    """Where only one stage is used, an override must reach it, whatever it sets itself."""
    if not (count := len(_stages(_read_toml(_find(os.fspath(source)))))):
        return list(overrides)
    return [
        f"stages.{stage % count}.{one}" if _parse_override(one)[0][0] in KEYS else one for one in overrides
    ]


def read_last_stage(source: str, overrides: Iterable[str]) -> Recipe:
    return read_recipe(source, for_stage(source, overrides, -1)).each_stage()[-1]


def _set_in_stage(table: Table, stage: Table, key: list[str], value: Any) -> None:
    """A stage's rewards and `env_options` replace the recipe's, so changing one entry starts from those."""
    depth = 2 if key[0] in SECTIONS else 1
    if len(key) > depth:
        own, base = (stage.setdefault(key[0], {}), table.get(key[0], {})) if depth == 2 else (stage, table)
        if (
            isinstance(own, dict)
            and isinstance(base, dict)
            and not (key[0] == "env_options" and "env" in own)
        ):
            own.setdefault(name := key[depth - 1], copy.deepcopy(base.get(name, {})))
            own[name] = {} if own[name] == "none" else own[name]
    _set(stage, key, "none" if value is None and len(key) <= depth else value)


def _stages(table: Table) -> list[Table]:
    listed = table.get("stages")
    return listed if isinstance(listed, list) and all(isinstance(one, dict) for one in listed) else []


def _stage(table: Table, which: str) -> Table:
    known = {str(number): stage for number, stage in enumerate(_stages(table))}
    known = {str(stage["name"]): stage for stage in known.values() if "name" in stage} | known
    if which not in known:
        raise BadInput(
            f"stages.{which}: no such stage; {nearest(which, known) if known else 'there are none'}"
        )
    return known[which]


def _refuse_if_overridden(stages: list[Table], key: list[str]) -> None:
    def sets(stage: Table) -> bool:
        own = stage.get(key[0])
        return key[1] in own if key[0] in SECTIONS and key[1:] and isinstance(own, dict) else key[0] in stage

    if stages and all(map(sets, stages)):
        name = ".".join(key)
        raise BadInput(f"{name}: every stage sets its own, so this has no effect; set stages.0.{name}")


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


def _parse_override(text: str) -> tuple[list[str], Any]:
    key, equals, written = text.partition("=")
    if not equals or not (key := key.strip()):
        raise BadInput(f"`{redact(text)}`: an override is KEY=VALUE, such as rollout.group_size=4")
    try:
        value = tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        value = None if written.lower() == "none" else written
    stage, key = re.findall(r"(stages\.[^.]+\.)?(.+)", key)[0]
    if key in _TEXT_KEYS and not isinstance(value, str | None):
        value = written
    prefix = stage.split(".")[:2] if stage else []
    if reward := _REWARD_KEY.fullmatch(key):  # "file.py:function" has a dot of its own
        return [*prefix, *reward[1].split("."), *filter(None, reward.groups()[1:])], value
    return [*prefix, *key.split(".")], value


def _as_data(value: Any) -> Table:
    """From Python, `data` may be the rows themselves."""
    return value if isinstance(value, dict) else {"train": value}


def _flatten(settings: Mapping[str, Any]) -> list[tuple[list[str], Any]]:
    """A section given as a dict changes only the keys that it holds. Rewards are replaced whole."""
    changes: list[tuple[list[str], Any]] = []
    for name, value in settings.items():
        if name == "data":
            value = _as_data(value)
        if isinstance(value, dict) and value and name not in ("rewards", "env_options"):
            changes += [([name, key], member) for key, member in value.items()]
        else:
            changes.append(([name], value))
    return changes


def _set(table: Table, key: list[str], value: Any) -> None:
    """None removes the key, which brings back its default."""
    for depth, part in enumerate(key):
        in_rewards = depth and key[depth - 1] == "rewards"
        if in_rewards:  # the recipe's own entry has been given a full path
            part = next((known for known in table if str(known).endswith(f"{os.sep}{part}")), part)
        if depth == len(key) - 1:
            if in_rewards and isinstance(table.get(part), dict) and isinstance(value, int | float):
                value = table[part] | {"weight": value}
            table[part] = value
            if value is None:
                del table[part]
            return
        if in_rewards and isinstance(table.get(part), int | float):
            table[part] = {"weight": table[part]}
        table = table.setdefault(part, {})
        if not isinstance(table, dict):
            raise BadInput(f"{'.'.join(key)}: `{'.'.join(key[: depth + 1])}` is a value, not a section")


def _anchor(table: Table, base: Path, env: Any = None) -> Table:
    """Makes every path absolute. What has the wrong type is left for the recipe to refuse."""
    env = table.get("env", env)

    def path(value: Any) -> Any:
        if isinstance(value, str) and (
            value == "none"
            or value.startswith(("hub:", PYTHON_OBJECT))
            or "://" in value
            or _is_module(value)
        ):
            return value
        return (
            os.path.normpath(base / Path(value).expanduser())
            if isinstance(value, str | os.PathLike)
            else value
        )

    def source(value: Any) -> Any:
        if not is_file_list(value, base):
            return path(value)
        return [listed_file(one) for one in value]

    def listed_file(value: Any) -> Any:
        if isinstance(value, os.PathLike):  # it stays one, since that may be all that tells it from a prompt
            return Path(path(value))
        return path(value) if may_be_source(value, base) else value

    def code(value: Any) -> Any:
        return path(value) if isinstance(value, str) and split_reference(value) else value

    def model(value: Any) -> Any:
        is_local = isinstance(value, str) and value and (value[0] in ".~" or (base / value).exists())
        return path(value) if is_local or isinstance(value, os.PathLike) else code(value)

    def judge(section: Any) -> Any:
        return converted(section, model=model, function=code)

    def rewards(value: Any) -> Any:
        if isinstance(value, dict):
            named = converted(
                value,
                judge=judge,
                search=lambda entry: converted(entry, judge=judge),
                recall=lambda entry: converted(entry, embedding=model),
                grounding=lambda entry: converted(entry, entailment=model, judge=judge),
            )
            return {code(key): entry for key, entry in named.items()}
        return each(code)(value)

    def each(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def apply(values: Any) -> Any:
            if isinstance(values, dict):
                return {key: convert(value) for key, value in values.items()}
            return (
                [convert(value) for value in values] if isinstance(values, list | tuple) else convert(values)
            )

        return apply

    def stages(listed: Any) -> Any:
        if not isinstance(listed, list | tuple) or not all(isinstance(one, dict) for one in listed):
            return listed
        return [_anchor(converted(one, data=_as_data), base, env) for one in listed]

    return converted(
        table,
        stages=stages,
        callbacks=each(code),
        critic=lambda section: converted(section, model=model),
        model=model,
        out=path,
        env=code,
        env_options=lambda options: converted(options, **dict.fromkeys(source_options(env), source)),
        teacher=judge,
        tools=each(code),
        rewards=rewards,
        data=lambda section: converted(section, train=source, eval=source, extra_eval=each(source)),
        lora=lambda section: converted(section, adapter=model),
        eval=lambda section: converted(section, rewards=rewards),
    )


def _is_module(text: str) -> bool:
    return (reference := split_reference(text)) is not None and not reference[0].endswith(".py")


def converted(section: Any, **converters: Callable[[Any], Any]) -> Any:
    if not isinstance(section, dict):
        return section
    return {key: converters[key](value) if key in converters else value for key, value in section.items()}
