"""The public class that lets a trained controller drive any torch training loop."""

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
from sapwood.features.optimizer.inner import DotProducts


class LearnedOptimizer(torch.optim.Optimizer):
    """SGD whose learning rate, momentum, clipping and weight decay a trained controller sets at each step.

    `controller` is the folder of a run of the `optimizer` recipe, or an export of one. The controller reads
    the loss, so `step` must be given it.

    Example:
        model = torch.nn.Linear(4, 1)
        optimizer = sapwood.LearnedOptimizer(model.parameters(), "runs/optimizer")
        x, y = torch.randn(32, 4), torch.randn(32, 1)
        for _ in range(20):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step(loss=loss)
    """

    def __init__(self, params: ParamsT, controller: str | os.PathLike[str]) -> None:
        self._weights = read_controller(Path(controller))
        super().__init__(params, {"lr": 0.0})
        # The controller's history lives in a parameter group, so that `state_dict` saves it.
        self.param_groups[0]["history"] = vars(Controls())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": self._weights}

    def _products(self, parameter: Any) -> torch.Tensor:
        """Returns one parameter's share of each field of `DotProducts`."""
        state = self.state[parameter]
        if not state:
            state.update(velocity=torch.zeros_like(parameter), previous=torch.zeros_like(parameter))
        tensors = (parameter, parameter.grad, state["velocity"], state["previous"])
        weights, gradient, velocity, previous = (tensor.flatten().float() for tensor in tensors)
        squares = [vector @ vector for vector in (weights, gradient, velocity, previous)]
        return torch.stack([*squares, gradient @ velocity, gradient @ previous])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:
        """Lets the controller choose this step's settings, and updates the parameters with them.

        The controller reads `loss`, or else what `closure` returns. A validation loss serves it best.
        """
        closure_loss = None
        if closure is not None:
            with torch.enable_grad():
                closure_loss = closure()
        if loss is None:
            loss = closure_loss
        if loss is None:
            raise BadInput("the controller needs the loss: call step(loss=loss), or give step a closure")
        parameters = [
            parameter
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        totals = sum((self._products(parameter).cpu() for parameter in parameters), torch.zeros(6))
        products = DotProducts(*totals.tolist())
        norm = math.sqrt(products.gradient_squared)
        if not (0 <= float(loss) < math.inf and sum(products) < math.inf):
            raise BadInput(
                f"the loss must be finite and not negative, and the gradient finite (got a loss of "
                f"{float(loss):g} and a norm of {norm:g}). Nothing was changed"
            )
        controls = Controls(**self.param_groups[0]["history"])
        features = np.array([controls.read(float(loss), norm, products.signals())], np.float32)
        outputs = mean_outputs(self._weights, features)[0].tolist()
        learning_rate, momentum, clip, decay = controls.act(outputs).values()
        self.param_groups[0]["history"] = vars(controls)
        for group in self.param_groups:
            group.update(lr=learning_rate, momentum=momentum, max_grad_norm=clip, weight_decay=decay)
        for parameter in parameters:
            state = self.state[parameter]
            state["previous"].copy_(parameter.grad)
            state["velocity"].mul_(momentum).add_(parameter.grad, alpha=clip / max(norm, clip))
            parameter.sub_(state["velocity"], alpha=learning_rate).mul_(1 - decay)
        return loss if closure is None else closure_loss
