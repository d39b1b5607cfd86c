"""Writes an exported model's `README.md`, which says how it was trained, how to use it and how it scored."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from sapwood.algorithms.base import Algorithm
from sapwood.config.recipe import Recipe
from sapwood.data.tasks import DataConfig
from sapwood.policies.base import CardText, PolicySpec
from sapwood.protocols import Metrics
from sapwood.runs.folder import RunFolder, read_manifest
from sapwood.runs.journal import of_stage, recorded_tools
from sapwood.runs.terminal import describe_score
from sapwood.trainer.manifest import Manifest

# What a held-out score means if nothing was played, by the names of its parts.
_LIKELIHOOD_MEASURES = {
    ("logprob",): "log-probability of a token",
    ("chosen", "rejected"): "log-probability of chosen, less rejected",
}
_QUANTIZED = [
    "It was trained and scored with the base model's layers in 4 bits (NF4). This export has the original",
    "layers in their place, so its own scores may differ.",
    "",
]


def add_card_and_deployment_files(
    export: Path,
    spec: PolicySpec,
    recipe: Recipe,
    run: RunFolder,
    stage: int,
    step: int,
    adapter: bool = False,
) -> None:
    """Completes a folder of exported weights. `recipe` is the whole run's, and `spec` is that of `stage`."""
    manifest = read_manifest(run.path)
    algorithms = [stage_recipe.algorithm for stage_recipe in recipe.each_stage()]
    text = spec.card_text(manifest["model"]["name"], adapter)
    lines = [
        *_heading(manifest, text, algorithms, step),
        *(_QUANTIZED if recipe.lora and recipe.lora.quantize else []),
        *_prompt(spec.recipe.data),
        *spec.complete_export(export, recorded_tools(run, stage)),
        *_scores(algorithms, run.lines("evals.jsonl"), step),
        *_hashes(manifest),
    ]
    (export / "README.md").write_text("\n".join(lines), encoding="utf-8")


def _heading(manifest: Manifest, text: CardText, algorithms: Sequence[Algorithm], step: int) -> Iterator[str]:
    base = manifest["model"]["name"]
    tags = {algorithm.hub_tag for algorithm in algorithms}
    yield "---"
    yield f"library_name: {text.library}"
    if text.has_base_model and not Path(base).is_absolute():
        yield f"base_model: {base}"
    yield f"tags: [sapwood, {tags.pop() if len(tags) == 1 else Algorithm.hub_tag}]"
    yield "---"
    yield f"# {text.title}, trained with Sapwood"
    yield ""
    names = manifest.get("algorithms") or [manifest["settings"]["algorithm"]["name"]]
    methods = ", then ".join(f"`{name}`" for name in names)
    seed, version = manifest["settings"]["seed"], manifest["versions"]["sapwood"]
    sentences = [
        f"{step} steps of {methods}, with seed {seed}, on Sapwood {version}.",
        text.how_to_load,
        "The base model's licence applies." if text.has_base_model else "",
    ]
    yield " ".join(filter(None, sentences))
    yield ""


def _prompt(data: DataConfig) -> list[str]:
    if not data.opening:
        return []
    lines = [f"    {json.dumps(message, ensure_ascii=False)}" for message in data.opening]
    return ["## Prompt", "", "In training, these messages came before each task:", "", *lines, ""]


def _scores(algorithms: Sequence[Algorithm], evals: Sequence[Metrics], step: int) -> list[str]:
    """Returns a table of each stage's first and last held-out scores, up to the exported step."""
    rows = []
    for stage, algorithm in enumerate(algorithms):
        scores = [score for score in of_stage(evals, stage) if score["step"] <= step]
        if not scores:
            continue
        last_step = step if stage == len(algorithms) - 1 else scores[-1]["step"]
        measures = _LIKELIHOOD_MEASURES if algorithm.is_supervised else {}
        if algorithm.needs_teacher:
            measures = {("teacher_kl",): "negative KL divergence from the teacher, for each token"}
        for score in scores:
            if score["step"] in (scores[0]["step"], last_step):
                played = "reward, sampled" if score.get("temperature") else "reward, greedy"
                measure = measures.get(tuple(score["parts"]), played)
                rows.append(
                    f"| {score['set']} | {stage} | {score['step']} | {measure} | {describe_score(score)} |"
                )
    table = ["| Set | Stage | Step | Measure | Mean |", "|---|---|---|---|---|", *rows]
    return ["## Held-out scores", "", *(table if rows else ["It was not evaluated."]), ""]


def _hashes(manifest: Manifest) -> list[str]:
    lines = [f"- model: `{manifest['model']['sha256']}`"]
    for kind in ("data", "rewards", "env"):
        lines += [f"- {kind}: {name}: `{digest}`" for name, digest in manifest[kind].items()]
    return ["## SHA-256 of what it was made from", "", *lines, ""]
