"""An optimizer of each kind. None amplifies rounding, so that the bound stays tight."""

from functools import partial

import torch


class TrustRatio(torch.optim.Optimizer):
    """Works tensor by tensor, and counts its steps in the group."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            params = [param for param in group["params"] if param.grad is not None]
            rate = group["lr"] * self.factor(params, group["step"]) / group["step"] ** 0.5
            for param in params:
                average = self.state[param].setdefault("average", torch.zeros_like(param))
                average.lerp_(param.grad, 0.5)
                param.sub_(average * (rate * (param.norm() + 1) / (average.norm() + 1)))

    def factor(self, params, step):
        return 1


class ClipsAfterAWarmUp(TrustRatio):
    """Couples all tensors, but not in its first step."""

    def factor(self, params, step):
        return 1 if step < 2 else 1 / (1 + sum(param.grad.norm().item() for param in params))


OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    "adamw": partial(torch.optim.AdamW, lr=0.02, eps=1e-3),
    "adamw_foreach": partial(torch.optim.AdamW, lr=0.02, eps=1e-3, foreach=True),
    "adafactor": partial(torch.optim.Adafactor, lr=0.02, eps=(1e-6, 1e-3)),
    "trust_ratio": TrustRatio,
    "clips_after_a_warm_up": ClipsAfterAWarmUp,
}
COUPLED = {"clips_after_a_warm_up"}
