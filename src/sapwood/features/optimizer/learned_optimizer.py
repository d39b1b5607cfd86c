"""A trained controller as a torch optimizer."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from sapwood.errors import BadInput
from sapwood.features.optimizer.controller import mean_outputs, read_controller
from sapwood.features.optimizer.controls import Controls
from sapwood.features.optimizer.inner import signals


class LearnedOptimizer(torch.optim.Optimizer):
    """SGD whose rate, momentum, clipping and decay are chosen at each step by a trained controller.

    `controller` is the folder of a run of the `optimizer` recipe, or an export of one.
    """

    def __init__(self, params: ParamsT, controller: str | os.PathLike[str]) -> None:
        self._weights = read_controller(Path(controller))
        super().__init__(params, {"lr": 0.0})
        # In a group, so that `state_dict` keeps what the controller remembers.
        self.param_groups[0]["history"] = vars(Controls())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": self._weights}

    def _products(self, parameter: Any) -> torch.Tensor:
        if not (state := self.state[parameter]):
            state.update(velocity=torch.zeros_like(parameter), previous=torch.zeros_like(parameter))
        vectors = [
            one.flatten().float() for one in (parameter, parameter.grad, state["velocity"], state["previous"])
        ]
        return torch.stack([one @ one for one in vectors] + [vectors[1] @ one for one in vectors[2:]])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:
        """The controller reads `loss`, or else what `closure` returns. A validation loss serves it best."""
        returned = None
        if closure is not None:
            with torch.enable_grad():
                returned = closure()
        if (loss := returned if loss is None else loss) is None:
            raise BadInput("the controller needs the loss: call step(loss=loss), or give step a closure")
        parameters = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        products = sum((self._products(p).cpu() for p in parameters), torch.zeros(6)).tolist()
        norm = math.sqrt(products[1])
        if not (0 <= float(loss) < math.inf and sum(products) < math.inf):
            raise BadInput(
                f"the loss must be finite and not negative, and the gradient finite (got a loss of "
                f"{float(loss):g} and a norm of {norm:g}). Nothing was changed"
            )
        controls = Controls(**self.param_groups[0]["history"])
        features = np.array([controls.read(float(loss), norm, signals(*products))], np.float32)
        rate, momentum, clip, decay = controls.act(mean_outputs(self._weights, features)[0].tolist()).values()
        self.param_groups[0]["history"] = vars(controls)
        for group in self.param_groups:
            group.update(lr=rate, momentum=momentum, max_grad_norm=clip, weight_decay=decay)
        for parameter in parameters:
            state = self.state[parameter]
            state["previous"].copy_(parameter.grad)
            state["velocity"].mul_(momentum).add_(parameter.grad, alpha=clip / max(norm, clip))
            parameter.sub_(state["velocity"], alpha=rate).mul_(1 - decay)
        return loss if closure is None else returned
