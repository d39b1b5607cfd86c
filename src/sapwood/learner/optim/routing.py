"""Decides which parameters Muon updates and which go to AdamW, by module type and never by name."""

from typing import Any

from torch import nn

_NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.modules.conv._ConvNd)


def _output_head(model: nn.Module) -> nn.Module | None:
    """Returns the head that a transformers model names, or in any other model its last linear layer."""
    for module in model.modules():
        get_head = getattr(module, "get_output_embeddings", None)
        if callable(get_head) and (head := get_head()) is not None:
            return head
    linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return linear_layers[-1] if linear_layers else None


def _adamw_parameter_ids(model: nn.Module) -> set[int]:
    """Returns the ids of the parameters that are not hidden matrices, whatever their shape."""
    head = _output_head(model)
    ids = set() if head is None else {id(parameter) for parameter in head.parameters()}
    for module in model.modules():
        is_adapter_on_embeddings = isinstance(getattr(module, "base_layer", None), nn.Embedding)
        if isinstance(module, _NOT_MATRICES) or is_adapter_on_embeddings:
            ids.update(id(parameter) for parameter in module.parameters())
        # In a module that holds stacked experts, the 2-D parameters are the experts' biases.
        direct_parameters = list(module.parameters(recurse=False))
        if any(parameter.ndim == 3 for parameter in direct_parameters):
            ids.update(id(parameter) for parameter in direct_parameters if parameter.ndim == 2)
    return ids


def route(model: nn.Module) -> list[dict[str, Any]]:
    """Returns the parameter groups for `Muon`, in which each trainable parameter appears once.

    A group's `muon` says which rule updates it, and `transposed` marks matrices stored as inputs by outputs.
    """
    adamw_ids = _adamw_parameter_ids(model)
    transposed_ids: set[int] = set()
    for module in model.modules():
        if type(module).__name__ == "Conv1D":  # This is GPT-2's linear layer.
            transposed_ids.update(id(parameter) for parameter in module.parameters(recurse=False))

    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        is_matrix = parameter.ndim in (2, 3) and min(parameter.shape[-2:]) > 1
        uses_muon = is_matrix and id(parameter) not in adamw_ids
        is_transposed = uses_muon and id(parameter) in transposed_ids
        members.setdefault((uses_muon, is_transposed), []).append(parameter)
    groups = [
        {"params": parameters, "muon": uses_muon, "transposed": is_transposed}
        for (uses_muon, is_transposed), parameters in members.items()
    ]
    return sorted(groups, key=lambda group: not group["muon"])  # Muon's groups come first.
