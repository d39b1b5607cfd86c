"""Checks and loads the teacher of a distillation."""

from pathlib import Path
from typing import TYPE_CHECKING

from sapwood.errors import BadInput

if TYPE_CHECKING:  # These import torch.
    from sapwood.config.recipe import Recipe
    from sapwood.models.files import ModelFiles
    from sapwood.models.policy import CausalPolicy
    from sapwood.models.teacher import TeacherModel


def named_teacher(recipe: "Recipe") -> str | None:
    """Returns the model that `algorithm.teacher` names. A run folder stands for its export."""
    name = getattr(recipe.algorithm, "teacher", None) if recipe.algorithm.needs_teacher else None
    return str(Path(name, "model")) if name and Path(name, "manifest.json").is_file() else name


def teacher_files(recipe: "Recipe", student: "ModelFiles") -> "ModelFiles":
    """Reads the teacher's config and tokenizer. Raises BadInput unless it can read the student's tokens."""
    from sapwood.models.files import ModelFiles

    name = named_teacher(recipe)
    if name is None:
        return student
    try:
        teacher = ModelFiles.read(name)
    except BadInput as error:
        raise BadInput(f"algorithm.teacher: {str(error).removeprefix('model: ')}") from None
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if differing := sorted(
        token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token)
    ):
        raise BadInput(
            f"algorithm.teacher: {name} has another tokenizer than the student, whose tokens it must score. "
            f"{len(differing):,} tokens differ, such as {differing[0]!r}. Take a teacher of the same family, "
            'or train on its replies with algorithm.name = "sft"'
        )
    return teacher


def load_teacher(recipe: "Recipe", student: "CausalPolicy") -> "TeacherModel":
    from sapwood.models.teacher import TeacherModel

    teacher = TeacherModel(
        teacher_files(recipe, student.files),
        student.device,
        precision="float32" if student.facts()["precision"] == "float32" else "bfloat16",
        temperature=student.temperature,
        pack_tokens=student.pack_tokens,
    )
    if teacher.model.vocabulary != student.model.vocabulary:
        raise BadInput(
            f"algorithm.teacher: it has embeddings for {teacher.model.vocabulary:,} tokens, "
            f"and the student for {student.model.vocabulary:,}"
        )
    return teacher
