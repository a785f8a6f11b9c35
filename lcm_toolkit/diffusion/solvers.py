"""Steps and jumps along a noise path: the parts that every consistency target is built from."""

from collections.abc import Callable

import torch
from torch import Tensor

from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.pipelines.scheduling_flow_map import NoisePath, per_sample

# The ODE to follow, as the split of x at time t: a teacher's, or a sample's own two parts.
type Field = Callable[[Tensor, Tensor], Estimate]


# A solver steps x from `t` to `s`. `here` is the field's value at `x` and `t`.
def euler(path: NoisePath, field: Field, here: Estimate, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
    return x + per_sample(s - t, x) * path.velocity(*here, t)


def ddim(path: NoisePath, field: Field, here: Estimate, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
    """Mix the same parts at `s`. Only on the cosine path does it differ from Euler's step."""
    return path.mix(*here, s)


def heun(path: NoisePath, field: Field, here: Estimate, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
    """A DDIM step, corrected to second order by the field's value at its end."""
    stepped = path.mix(*here, s)
    change = path.velocity(*field(stepped, s), s) - path.velocity(*here, s)
    return stepped + per_sample(s - t, x) / 2 * change


SOLVERS = {"euler": euler, "ddim": ddim, "heun": heun}


def jump_coefficients(path: NoisePath, t: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """The jump from `t` to `r` is p * x + q * w, where w is the velocity of the network's split.

    On the linear path p is 1 and q is r - t, so that w is MeanFlow's average velocity.
    """
    (a, b), (a_rate, b_rate) = path.coefficients(t), path.rates(t)
    a_end, b_end = path.coefficients(r)
    area = a * b_rate - a_rate * b
    return (a_end * b_rate - b_end * a_rate) / area, (a * b_end - b * a_end) / area


def plug_in(path: NoisePath, own: Estimate, t: Tensor, allowed: Tensor) -> Estimate:
    """The posterior mean of each row's split, if the batch's clean rows were all the data.

    `allowed[j, i]` says whether row j may have come from row i. From arXiv 2512.11831.
    """
    rows, (a, b) = own.clean.flatten(1), path.coefficients_for(own.clean, t)
    signal, noise = a.flatten(1), b.flatten(1)
    overlaps = path.mix(*own, t).flatten(1) @ rows.T
    logits = signal * (overlaps - signal / 2 * rows.square().sum(1)) / noise.square()
    clean = (logits.masked_fill(~allowed, -torch.inf).softmax(1) @ rows).view_as(own.clean)
    return Estimate(clean, own.noise + a / b * (own.clean - clean))
