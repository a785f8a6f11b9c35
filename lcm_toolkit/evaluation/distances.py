"""Distances between two sets of feature vectors, one vector per row."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

PATCH_SIDE = 3
PATCH_SCALES = (1, 2, 4)
NEIGHBOURS = 3
# Pairwise distances take this many rows at a time, so that memory grows linearly.
BLOCK = 1024


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """The squared Wasserstein-2 distance between Gaussians fitted to the two sets."""
    sets = [features.double() for features in (first, second)]
    means = [features.mean(0) for features in sets]
    roots = [torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in sets]
    return _between_gaussians(means, roots)


def _between_gaussians(means: Sequence[Tensor], roots: Sequence[Tensor]) -> float:
    # With covariance R'R, the trace of the root of two covariances' product is the nuclear norm
    # of R1 R2'. That stays exact when there are fewer samples than features.
    overlap = torch.linalg.matrix_norm(roots[0] @ roots[1].T, "nuc")
    covariance = roots[0].square().sum() + roots[1].square().sum() - 2 * overlap
    return max(0.0, float((means[0] - means[1]).square().sum() + covariance))


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """The unbiased squared MMD under KID's cubic kernel. Near zero it can come out negative."""
    first, second = first.double(), second.double()

    def kernel(products: Tensor) -> Tensor:
        return (products / first.shape[1] + 1) ** 3

    def total(rows: Tensor, columns: Tensor) -> float:
        return sum(float(kernel(block @ columns.T).sum()) for block in rows.split(BLOCK))

    def within(rows: Tensor) -> float:
        diagonal = float(kernel(rows.square().sum(1)).sum())
        return (total(rows, rows) - diagonal) / (len(rows) * (len(rows) - 1))

    return within(first) + within(second) - 2 * total(first, second) / (len(first) * len(second))


def fraction_inside(points: Tensor, manifold: Tensor) -> float:
    """The fraction of `points` within some `manifold` point's third-neighbour radius.

    Samples inside the reference give precision, and the reverse gives recall (arXiv 1904.06991).
    """
    points, manifold = points.double(), manifold.double()
    radii = torch.cat(
        [
            torch.cdist(block, manifold).kthvalue(NEIGHBOURS + 1).values
            for block in manifold.split(BLOCK)
        ]
    )
    inside = [(torch.cdist(block, manifold) <= radii).any(1) for block in points.split(BLOCK)]
    return float(torch.cat(inside).double().mean())


def diversity(features: Tensor, period: int) -> float:
    """Mean cosine distance between samples of one prompt; prompts repeat every `period` rows."""
    return float(1 - functional.cosine_similarity(features[:-period], features[period:]).mean())


def patches(images: Tensor) -> dict[str, Tensor]:
    """The moments of each image's small patches, at most 64 at each of three scales.

    They are the sum of p p', for patches p with a 1 appended, so those of images add up.
    """
    found = {}
    for scale in PATCH_SCALES:
        pooled = functional.avg_pool2d(images.double(), scale, ceil_mode=True)
        side = min(PATCH_SIDE, *pooled.shape[-2:])
        stride = -(-(max(pooled.shape[-2:]) - side + 1) // 8)
        columns = functional.pad(
            functional.unfold(pooled, side, stride=stride), (0, 0, 0, 1), value=1
        )
        found[f"scale{scale}"] = columns @ columns.mT
    return found


def patch_distance(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """Fréchet distance between `patches`, as a percentage of the second set's variance.

    It needs no trained network and few images, and notices blur, noise and lost contrast.
    """
    shares = []
    for scale in second:
        means, roots = zip(*(_gaussian(x[scale].sum(0)) for x in (first, second)), strict=True)
        shares.append(_between_gaussians(means, roots) / max(float(roots[1].square().sum()), 1e-12))
    return 100 * sum(shares) / len(shares)


def _gaussian(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and a root R of the covariance R'R."""
    count, total = moments[-1, -1], moments[-1, :-1]
    scatter = moments[:-1, :-1] - total.outer(total) / count
    variances, axes = torch.linalg.eigh(scatter / (count - 1).clamp(min=1))
    return total / count, (axes * variances.clamp(min=0).sqrt()).T
