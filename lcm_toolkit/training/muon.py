"""Muon (arXiv 2502.16982): momentum whose singular values are all brought near one.

torch's own takes one 2-D weight at a time, in bf16, and cannot skip a bad step without waiting for
the device. A LoRA has hundreds of small factors of a few shapes, so here each shape is one batch.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
# The Newton-Schulz polynomial's coefficients, and how often it is applied.
LINEAR, CUBIC, QUINTIC, ITERATIONS = 3.4445, -4.7750, 2.0315, 5
# That of AdamW's updates, so that both take the same learning rates.
UPDATE_RMS = 0.2


def orthogonalised(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    matrices = torch.nn.functional.normalize(matrices, dim=(1, 2))
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        terms = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        matrices = torch.baddbmm(matrices, terms, matrices, beta=LINEAR)
    return matrices


class Muon(torch.optim.Optimizer):
    """Like torch's fused optimisers, it divides by `grad_scale` and obeys `found_inf`."""

    _step_supports_amp_scaling = True
    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._step_alike(weights, group["lr"], group["weight_decay"])

    def _step_alike(self, weights: list[Any], rate: float, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        stored = [self.state[weight]["momentum"] for weight in weights]
        gradients = torch.stack([weight.grad for weight in weights]) / self.grad_scale
        before, is_good = torch.stack(stored), self.found_inf == 0
        momenta = before.lerp(gradients, 1 - MOMENTUM)
        ahead = gradients.lerp(momenta, MOMENTUM).flatten(2)
        update = orthogonalised(ahead).view_as(momenta) * UPDATE_RMS * max(ahead.shape[1:]) ** 0.5
        if weight_decay:
            update += weight_decay * torch.stack(weights)
        torch._foreach_copy_(stored, momenta.where(is_good, before).unbind())
        torch._foreach_sub_(weights, update.where(is_good, 0).unbind(), alpha=rate)
