"""Exact Jacobian-vector products through a network, in the memory of a forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import dual_level, make_dual, unpack_dual
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Attention takes as many queries at a time as keep its scores within this many numbers.
SCORES_AT_ONCE = 2**24


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """Fused kernels have no forward-mode rule, and the plain one keeps all scores at once."""
    assert not any(options.values()), "dropout, causal masks and grouped queries have no rule here"
    # In fp32, as fused kernels are inside: SD2.1's scores overflow half precision.
    with torch.autocast(query.device.type, enabled=False):
        duals = [unpack_dual(x.float()) for x in (query, key, value)]
        output, change = _attention_and_change(duals, attn_mask, scale or query.shape[-1] ** -0.5)
    return make_dual(output.to(query.dtype), change.to(query.dtype))


def _attention_and_change(duals: Any, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    (queries, query_change), (keys, key_change), (values, value_change) = duals
    if mask is not None:
        mask = mask if mask.is_floating_point() else mask.float().log()
        mask = mask.expand(*queries.shape[:-1], -1)
    keys = keys.transpose(-1, -2)
    count = max(1, SCORES_AT_ONCE // (queries.shape[:-2].numel() * keys.shape[-1]))
    outputs, changes = [], []
    for start in range(0, queries.shape[-2], count):
        part = (..., slice(start, start + count), slice(None))
        some = queries[part] * scale
        weights = (some @ keys if mask is None else some @ keys + mask[part]).softmax(-1)
        outputs.append(weights @ values)
        moved = 0 if query_change is None else (query_change[part] * scale) @ keys
        if key_change is not None:
            moved = moved + some @ key_change.transpose(-1, -2)
        moved = weights * moved
        change = moved @ values - moved.sum(-1, keepdim=True) * outputs[-1]
        changes.append(change if value_change is None else change + weights @ value_change)
    return torch.cat(outputs, dim=-2), torch.cat(changes, dim=-2)


def _group_norm(
    images: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """torch's rule cannot read channels-last images, and is slow for constant weights."""
    normed, change = unpack_dual(functional.group_norm(images.contiguous(), num_groups, eps=eps))
    weight, bias = (x.to(normed.dtype).view(-1, *[1] * (images.ndim - 2)) for x in (weight, bias))
    output = torch.addcmul(bias, normed, weight)
    return output if change is None else make_dual(output, change * weight)


RULES: dict[Callable, Callable] = {
    functional.scaled_dot_product_attention: _attention,
    functional.group_norm: _group_norm,
}


class _OwnRules(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return RULES.get(func, func)(*args, **(kwargs or {}))


@torch.no_grad()
def with_tangent(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], directions: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The function's value, and its derivative along `directions`. Weights count as constant."""
    with dual_level(), _OwnRules():
        value, change = unpack_dual(function(*map(make_dual, inputs, directions, strict=True)))
    assert change is not None
    return value, change
