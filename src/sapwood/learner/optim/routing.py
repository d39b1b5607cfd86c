"""Which parameters Muon takes: decided by module type and tensor identity, never by name."""

from typing import Any

from torch import nn

_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.modules.conv._ConvNd)


def _output_head(model: nn.Module) -> nn.Module | None:
    """A transformers model names its head. In any other, it is the last linear layer."""
    for module in model.modules():
        if callable(find := getattr(module, "get_output_embeddings", None)) and (head := find()) is not None:
            return head
    return next((m for m in reversed(list(model.modules())) if isinstance(m, nn.Linear)), None)


def route(model: nn.Module) -> list[dict[str, Any]]:
    """Parameter groups for `Muon`, in which each trainable parameter appears once."""
    edges: list[nn.Module] = [module for module in model.modules() if isinstance(module, _NOT_MATRICES)]
    # An adapter on the embeddings wraps them.
    edges += [m for m in model.modules() if isinstance(getattr(m, "base_layer", None), nn.Embedding)]
    if (head := _output_head(model)) is not None:
        edges.append(head)
    for_adamw = {id(parameter) for module in edges for parameter in module.parameters()}
    transposed: set[int] = set()
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if type(module).__name__ == "Conv1D":  # GPT-2's linear layer, stored as inputs by outputs
            transposed.update(map(id, own))
        if any(parameter.ndim == 3 for parameter in own):  # beside stacked experts, 2-D means their biases
            for_adamw.update(id(parameter) for parameter in own if parameter.ndim == 2)

    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            muon = (
                parameter.ndim in (2, 3) and min(parameter.shape[-2:]) > 1 and id(parameter) not in for_adamw
            )
            groups.setdefault((muon, muon and id(parameter) in transposed), []).append(parameter)
    return [
        {"params": parameters, "muon": muon, "transposed": flipped}
        for (muon, flipped), parameters in sorted(groups.items(), key=lambda item: not item[0][0])
    ]
