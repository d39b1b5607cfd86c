"""Maps the weight names in the first release's checkpoints and recipes to today's names.

That release loaded some image-and-text models as their language model alone, and others whole, with their
towers among the trainable weights. Text gave the towers no gradient, so a checkpoint's copy of them equals
the base model's.
"""

from collections.abc import Collection

from sapwood.models.multimodal import text_only_name

TOWERS = (
    "vision_tower",
    "multi_modal_projector",
    "vision_embed_tokens",
    "audio_tower",
    "embed_vision",
    "embed_audio",
)


def present_names(saved: Collection[str], present: Collection[str]) -> dict[str, str]:
    """Maps each saved weight's name to the name that it has now. Towers that no longer train are left out."""
    known = {text_only_name(name): name for name in present} | {name: name for name in present}
    kept = [name for name in saved if name in known or set(TOWERS).isdisjoint(name.split("."))]
    return {name: known.get(name, name) for name in kept}
