"""Names in checkpoints and recipes of the first release, which loaded image-and-text models in other ways.

It loaded some as their language model alone, and others whole, with their towers among what trains. Text gave
those no gradient, so what a checkpoint holds of them is what the base model has.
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
    """The name that each saved weight has now. Those of towers that no longer train are left out."""
    known = {text_only_name(name): name for name in present} | {name: name for name in present}
    kept = [name for name in saved if name in known or set(TOWERS).isdisjoint(name.split("."))]
    return {name: known.get(name, name) for name in kept}
