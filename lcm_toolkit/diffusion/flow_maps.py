"""Steps and jumps along a continuous path: the parts that every flow-map target is built from."""

from collections.abc import Callable

import torch
from torch import Tensor

from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.pipelines.scheduling_flow_map import Path, per_image

# Whatever tells a trajectory where to go: a teacher, or the sample's own two parts.
type Field = Callable[[Tensor, Tensor], Estimate]


# A solver steps from `t` to `s`. `here` is the field's value at `x` and `t`.
def euler(path: Path, field: Field, here: Estimate, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
    return x + per_image(x, s - t)[0] * path.velocity(*here, t)


def ddim(path: Path, field: Field, here: Estimate, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
    return path.mix(*here, s)


def heun(path: Path, field: Field, here: Estimate, x: Tensor, t: Tensor, s: Tensor) -> Tensor:
    step, slope = per_image(x, s - t)[0], path.velocity(*here, t)
    return x + step / 2 * (slope + path.velocity(*field(x + step * slope, s), s))


SOLVERS = {"euler": euler, "ddim": ddim, "heun": heun}


def jump_coefficients(path: Path, t: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """The jump from `t` to `r` is p * x + q * w, where w is the velocity of the network's split.

    On the linear path p is 1 and q is r - t, so that w is MeanFlow's average velocity.
    """
    (a, b), (a_rate, b_rate), (a_end, b_end) = (
        path.coefficients(t),
        path.rates(t),
        path.coefficients(r),
    )
    area = a * b_rate - a_rate * b
    return (a_end * b_rate - b_end * a_rate) / area, (a * b_end - b * a_end) / area


def plug_in(path: Path, own: Estimate, t: Tensor, allowed: Tensor) -> Estimate:
    """The ideal split of each row's mixture, if the batch's clean rows were all the data.

    Row j may be explained by row i where `allowed[j, i]`. From arXiv 2512.11831.
    """
    rows, (a, b) = own.clean.flatten(1), per_image(own.clean, *path.coefficients(t))
    signal, noise = a.flatten(1), b.flatten(1)
    overlaps = path.mix(*own, t).flatten(1) @ rows.T
    logits = signal * (overlaps - signal / 2 * rows.square().sum(1)) / noise.square()
    clean = (logits.masked_fill(~allowed, -torch.inf).softmax(1) @ rows).view_as(own.clean)
    return Estimate(clean, own.noise + a / b * (own.clean - clean))
