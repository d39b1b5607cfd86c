"""The Muon optimizer, which uses Muon for hidden matrices and AdamW for all other parameters."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from sapwood.learner.optim.orthogonalise import orthogonalise
from sapwood.learner.optim.routing import route
from sapwood.learner.optim.sharing import ranks_of, share_out
from sapwood.utils.hardware import fast_dtype

# These bound the memory of one batched Newton-Schulz iteration. On a CPU, fresh pages for larger stacks
# cost more than batching saves.
_STACK_ELEMENTS = 1 << 23
_STACK_ELEMENTS_ON_CPU = 1 << 21


def _orthogonalise_stack(stack: Tensor) -> Tensor:
    """Orthogonalises every matrix in a stack of any depth, in the dtype that is fastest on its device."""
    dtype = fast_dtype(stack.device, min(stack.shape[-2:]))
    return orthogonalise(stack.flatten(0, -3), dtype).reshape(stack.shape)


class Muon(torch.optim.Optimizer):
    """A torch optimizer that uses Muon for a model's hidden matrices, and AdamW for its other parameters.

    It takes the model instead of its parameters, so that it can give embeddings, the output head, norms and
    biases to AdamW. With `scale="adamw"`, a matrix moves as far as it would under AdamW, so one learning rate
    serves both parts. With `scale="original"`, updates have the size of the original Muon, and `adamw_lr`
    should set AdamW's learning rate separately.

    Example:
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
        optimizer = sapwood.Muon(model, lr=1e-3)
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-5,
        *,
        adamw_lr: float | None = None,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        scale: Literal["adamw", "original"] = "adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("Muon takes the model, not its parameters: it routes them by module type")
        betas_are_valid = all(0 <= beta < 1 for beta in (momentum, *betas))
        if min(lr, adamw_lr or 0, weight_decay) < 0 or not betas_are_valid:
            raise ValueError("rates and decay must not be negative; momentum and betas must be in [0, 1)")
        if scale not in ("adamw", "original"):
            raise ValueError(f'scale must be "adamw" or "original", not {scale!r}')
        groups = route(model)
        for group in groups:
            group["lr"] = lr if group["muon"] or adamw_lr is None else adamw_lr
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "muon": False,
            "transposed": False,
            "momentum": momentum,
            "nesterov": nesterov,
            "scale": scale,
            "betas": betas,
            "eps": eps,
        }
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the loss of `closure` if one is given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            if group["muon"]:
                self._muon_step(parameters, group)
            else:
                self._adamw_step(parameters, group)
        return loss

    def _muon_step(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Updates matrices by their orthogonalised momentum.

        Matrices of one shape are processed in stacks.
        """
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape, parameter.device, ranks_of(parameter)].append(parameter)
        for (shape, device, ranks), matrices in by_shape.items():
            rows, columns = reversed(shape[-2:]) if group["transposed"] else shape[-2:]
            if group["scale"] == "adamw":
                scale = 0.2 * math.sqrt(max(rows, columns))
            else:
                scale = math.sqrt(max(1, rows / columns))
            max_elements = _STACK_ELEMENTS_ON_CPU if device.type == "cpu" else _STACK_ELEMENTS
            stack_size = ranks * max(1, max_elements // shape.numel())
            for start in range(0, len(matrices), stack_size):
                stack = matrices[start : start + stack_size]
                updates = self._orthogonalise([self._direction(parameter, group) for parameter in stack])
                for parameter, update in zip(stack, updates, strict=True):
                    if group["weight_decay"]:
                        parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.add_(update, alpha=-group["lr"] * scale)

    def _direction(self, parameter: Tensor, group: dict[str, Any]) -> Tensor:
        """Adds the gradient to the parameter's momentum, and returns the direction to orthogonalise."""
        state = self.state[parameter]
        gradient = parameter.grad
        assert gradient is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        return gradient.lerp(average, group["momentum"]) if group["nesterov"] else average

    def _orthogonalise(self, directions: list[Tensor]) -> list[Tensor]:
        """Orthogonalises matrices of one shape, and divides the work among the ranks if they are sharded."""
        if ranks_of(directions[0]) > 1:
            return share_out(directions, _orthogonalise_stack)
        return list(_orthogonalise_stack(torch.stack(directions)))

    def _adamw_step(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros(())
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=all(parameter.is_cpu for parameter in parameters) or None,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
