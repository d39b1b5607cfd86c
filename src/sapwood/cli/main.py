"""The `sapwood` command. Each subcommand imports what it needs, so that `--help` is quick."""

import os
import shutil
import sys
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer

from sapwood.errors import BadInput, BudgetReached, RunFailed
from sapwood.utils.output import forgiving_output
from sapwood.utils.text import printable, redact

app = typer.Typer(
    help="Reinforcement-learning post-training for language-model agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a bundled recipe's name.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as rollout.group_size=4."),
]
Checkpoint = Annotated[str, typer.Option(help="latest, best, or a step.")]


def show(text: str, err: bool = False) -> None:
    """Prints a line, with secrets redacted and control characters made harmless."""
    typer.echo(printable(redact(text)), err=err)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        show(f"sapwood {metadata.version('sapwood')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Takes the options that come before a subcommand."""


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train a model, or resume its run."""
    from sapwood.config.reading import read_recipe
    from sapwood.trainer.trainer import train_recipe

    train_recipe(read_recipe(recipe, overrides or ()))


@app.command()
def check(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Find what can go wrong before step 1."""
    from sapwood.config.reading import read_recipe
    from sapwood.trainer.check import check_recipe

    colours = {"ok": "green", "warning": "yellow", "problem": "red"}
    problems = 0
    for finding in check_recipe(read_recipe(recipe, overrides or ())):
        if finding.level == "problem":
            problems += 1
        typer.secho(f"{finding.level:8}", fg=colours[finding.level], nl=False)
        show(finding.text)
        for text, trained in finding.shown:
            if trained:
                typer.secho(printable(f"«{text}»"), fg="green", nl=False)
            else:
                typer.secho(printable(text), nl=False)
        if finding.shown:
            show("")
    show(f"Problems to mend before training: {problems}." if problems else "Ready to train.")
    raise typer.Exit(1 if problems else 0)


@app.command()
def score(
    recipe: RecipeName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Task rows with a `completion` column.")],
    overrides: Overrides = None,
) -> None:
    """Score given replies, a JSON line each. Loads no model."""
    from contextlib import redirect_stdout

    from sapwood.config.reading import read_last_stage
    from sapwood.rewards.shape import ESTIMATED
    from sapwood.runs.files import to_json
    from sapwood.trainer.score import score_file

    results = sys.stdout
    warned_of_estimate = False
    with redirect_stdout(sys.stderr):  # What a reward prints must not land among the results.
        for episode in score_file(read_last_stage(recipe, overrides or ()), file):
            print(to_json({"reward": episode.reward, "parts": episode.parts}), file=results, flush=True)
            if episode.reward is None:
                show(f"{episode.task.place}: unscored: {'; '.join(episode.notes.values())}", err=True)
            if not warned_of_estimate and ESTIMATED in episode.notes.values():
                warned_of_estimate = True
                show(f"warning: {ESTIMATED}. For exact counts, add a `completion_ids` column.", err=True)


@app.command("eval")
def evaluate(
    source: Annotated[
        str, typer.Argument(metavar="RUN|RECIPE", help="A run or a checkpoint, or a recipe's own model.")
    ],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    checkpoint: Checkpoint = "latest",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the episodes in this new folder, for `view`.")
    ] = None,
) -> None:
    """The held-out score, with a 95% interval."""
    from contextlib import redirect_stdout

    from sapwood.runs.files import to_json
    from sapwood.runs.terminal import describe_score, score_details
    from sapwood.trainer.saved import evaluate_saved

    with redirect_stdout(sys.stderr):
        result = evaluate_saved(source, overrides or (), checkpoint, out)
    if as_json:
        print(to_json(result))
        return
    for name, set_score in {"held_out": result, **result["extra_eval"]}.items():
        show(f"{name}: {describe_score(set_score)}")
        if len(set_score["parts"]) > 1:
            for part, mean in set_score["parts"].items():
                show(f"  {part}: {mean:.3f}")
        for line in score_details(set_score):
            show(line)


@app.command()
def export(
    run: RunPath,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    overrides: Overrides = None,
    checkpoint: Checkpoint = "latest",
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the LoRA adapter, not the merged model.")
    ] = False,
    bfloat16: Annotated[
        bool, typer.Option("--bfloat16", help="Round to half the size, and measure the effect.")
    ] = False,
) -> None:
    """Write a checkpoint as an ordinary model."""
    from sapwood.trainer.exporting import export_saved

    show(export_saved(run, folder, overrides or (), checkpoint, adapter, bfloat16))


@app.command()
def verify(run: RunPath, overrides: Overrides = None) -> None:
    """Check that hashes, ledger and export still agree."""
    from sapwood.trainer.verify import verify_run

    results = verify_run(run, overrides or ())
    for subject, problems in results:
        if problems is None:
            verdict = "not checked: the folder has nothing to compare"
        elif problems:
            verdict = "DIFFERS"
        else:
            verdict = "ok"
        show("\n  ".join([f"{subject}: {verdict}", *(problems or ())]))
    raise typer.Exit(1 if any(result.problems for result in results) else 0)


@app.command()
def view(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, which are overlaid.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback; 0 picks a free one.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one standalone page instead.")
    ] = None,
) -> None:
    """Show runs on a local web page."""
    from sapwood import viewer

    if out is None:
        viewer.serve(runs, port, show)
    else:
        viewer.write_page(runs, out)
        show(f"Wrote {out}")


@app.command()
def serve(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A built-in name, file.py:Class, or a recipe.")],
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback; 0 picks a free one.")] = 8000,
) -> None:
    """Offer an environment over OpenEnv."""
    from sapwood import registry

    registry.load("hook", "serve")(env, overrides or (), port, show, lambda text: show(text, err=True))


@app.command()
def chat(
    source: Annotated[str, typer.Argument(metavar="RUN|MODEL", help="A run folder, or any model.")],
    overrides: Overrides = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve it on loopback instead; 0 picks a free port.")
    ] = None,
) -> None:
    """Talk to a model, or serve it to OpenAI's and Anthropic's SDKs."""
    from sapwood.cli.chat import run_chat

    run_chat(source, overrides or (), port, show)


@app.command()
def init(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the bundled recipes, or copy one here to edit."""
    from sapwood.recipes import bundled
    from sapwood.settings import nearest

    if name is None:
        for recipe_name, path in bundled().items():
            header_comment = takewhile(
                lambda line: line.startswith("#"), path.read_text("utf-8").splitlines()
            )
            summary = " ".join(line.lstrip("# ") for line in header_comment)
            show(textwrap.fill(f"{recipe_name:12}{summary}", 100, subsequent_indent=" " * 12))
        return
    if name not in bundled():
        raise BadInput(f"there is no bundled recipe `{name}`; {nearest(name, bundled())}")
    recipe = bundled()[name]
    recipe_text = recipe.read_text("utf-8")
    # The Python files that the recipe names, as "file.py:function", are copied with it.
    python_files = [path for path in recipe.parent.glob("*.py") if f'"{path.name}:' in recipe_text]
    sources = [recipe, *python_files]
    if existing := [path.name for path in sources if Path(path.name).exists()]:
        raise BadInput(f"{existing[0]}: already exists here, and is left as it is")
    for path in sources:
        shutil.copyfile(path, path.name)
    written = " and ".join(sorted(path.name for path in sources))
    show(f"Wrote {written}. Run it with: sapwood train {name}.toml")


@contextmanager
def _guard_for(command: list[str]) -> Iterator[None]:
    """Keeps the user's code from freezing the command, or from keeping it from ending."""
    if command not in (["train"], ["check"], ["eval"], ["score"]):
        yield
        return
    import multiprocessing

    from sapwood.trainer.watchdog import watched

    earlier = multiprocessing.active_children()
    try:
        with nullcontext() if command == ["train"] else watched():  # Training has a watchdog of its own.
            yield
    finally:
        for child in multiprocessing.active_children():
            if child not in earlier:  # Python would wait at exit for a reward's stuck pool.
                child.kill()


def main() -> None:
    """Runs the command. The exit status is 2 for bad input, and 1 for any other failure."""
    # `score` is a filter, so it should stop when its reader has gone. The others finish their work.
    with forgiving_output("stderr", *(() if sys.argv[1:2] == ["score"] else ["stdout"])):
        _run_command()


def _run_command() -> None:
    try:
        with _guard_for(sys.argv[1:2]):
            app()
    except BadInput as error:
        show(f"error: {error}", err=True)
        sys.exit(2)
    except BrokenPipeError:  # The reader has gone, as `head` does. The flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except BudgetReached as error:
        show(f"Stopped at a cap: {error}", err=True)
    except (RunFailed, OSError) as error:
        show(f"failed: {error}", err=True)
        sys.exit(1)
    except Exception:
        show(traceback.format_exc(), err=True)
        sys.exit(1)
