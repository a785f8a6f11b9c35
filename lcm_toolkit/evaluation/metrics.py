"""Each metric turns images into features, and two sets of features into scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional
lazy import timm
lazy from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
lazy from transformers import Dinov2Model

from lcm_toolkit.errors import first_line
from lcm_toolkit.evaluation import distances
from lcm_toolkit.models.clip import ClipModel, clip_identity
from lcm_toolkit.models.dino import IMAGENET_MEAN, IMAGENET_STD

type Features = dict[str, Tensor]


def _prepared(images: Tensor, side: int, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    resized = functional.interpolate(images, (side, side), mode="bicubic", antialias=True)
    mean_and_std = images.new_tensor([mean, std]).view(2, 3, 1, 1)
    return (resized.clamp(0, 1) - mean_and_std[0]) / mean_and_std[1]


def _input_side(images: Tensor) -> int:
    """Enlarging a tiny image to the usual 224 px would only cost time."""
    return 112 if images.shape[-1] <= 112 else 224


class Metric(ABC):
    """Constructing one loads trained weights or raises: none ever runs on random ones."""

    names: ClassVar[tuple[str, ...]]
    weights: str

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def features(self, images: Tensor, prompts: Sequence[str]) -> Features:
        """`images` are RGB in [0, 1], on the metric's device."""

    def scores(self, samples: Features, reference: Features, period: int) -> dict[str, float]:
        return {self.names[0]: distances.frechet_distance(samples["all"], reference["all"])}


class Patches(Metric):
    names = ("patch_distance",)
    weights = "none"

    def features(self, images: Tensor, prompts: Sequence[str]) -> Features:
        return distances.patches(functional.adaptive_avg_pool2d(images, min(64, images.shape[-1])))

    def scores(self, samples: Features, reference: Features, period: int) -> dict[str, float]:
        return {"patch_distance": distances.patch_distance(samples, reference)}


class Dino(Metric):
    names = ("dino_frechet", "dino_kernel", "precision", "recall", "diversity")
    weights = "facebook/dinov2-small"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.model = Dinov2Model.from_pretrained(self.weights).eval().to(device)

    def features(self, images: Tensor, prompts: Sequence[str]) -> Features:
        pixels = _prepared(images, _input_side(images), IMAGENET_MEAN, IMAGENET_STD)
        return {"all": self.model(pixels).pooler_output}

    def scores(self, samples: Features, reference: Features, period: int) -> dict[str, float]:
        found, wanted = samples["all"], reference["all"]
        return super().scores(samples, reference, period) | {
            "dino_kernel": distances.kernel_distance(found, wanted),
            "precision": distances.fraction_inside(found, wanted),
            "recall": distances.fraction_inside(wanted, found),
            "diversity": distances.diversity(found, period),
        }


class ResNet(Metric):
    """A second opinion, for students that were trained against DINOv2."""

    names = ("resnet_frechet",)
    weights = "resnet50.a1_in1k"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.model = (
            timm.create_model(self.weights, pretrained=True, num_classes=0).eval().to(device)
        )

    def features(self, images: Tensor, prompts: Sequence[str]) -> Features:
        pixels = _prepared(images, _input_side(images), IMAGENET_MEAN, IMAGENET_STD)
        return {"all": self.model(pixels)}


class Inception(Metric):
    """torch-fidelity's port of the network and the resizing behind published FIDs."""

    names = ("fid",)
    weights = "inception-v3-compat"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.model = FeatureExtractorInceptionV3(self.weights, ["2048"]).eval().to(device)

    def features(self, images: Tensor, prompts: Sequence[str]) -> Features:
        return {"all": self.model((images * 255).round().byte())[0]}


class Clip(Metric):
    """The mean cosine between an image and its prompt."""

    names = ("clip_score",)

    def __init__(self, device: torch.device, weights: str) -> None:
        super().__init__(device)
        self.weights, self.model = clip_identity(weights), ClipModel(weights, device)

    def features(self, images: Tensor, prompts: Sequence[str]) -> Features:
        size, mean, std = (self.model.image_format[key] for key in ("size", "mean", "std"))
        side = size if isinstance(size, int) else size[0]
        embedding = self.model.network.encode_image(_prepared(images, side, mean, std))
        return {"match": functional.cosine_similarity(embedding, self.model.embed_text(prompts))}

    def scores(self, samples: Features, reference: Features, period: int) -> dict[str, float]:
        return {"clip_score": float(samples["match"].mean())}


METRIC_CLASSES: dict[str, type[Metric]] = {
    "dino": Dino,
    "resnet": ResNet,
    "fid": Inception,
    "clip": Clip,
}


def load_metrics(
    wanted: Sequence[str], clip_model: str, has_prompts: bool, device: torch.device
) -> tuple[list[Metric], dict[str, str]]:
    """Return the metrics that can run, and for every other score the reason why it cannot."""
    metrics: list[Metric] = [Patches(device)]
    missing: dict[str, str] = {}
    for name, metric in METRIC_CLASSES.items():
        if metric is Clip and not has_prompts:
            reason = "the model takes no prompts"
        elif name not in wanted:
            reason = f"not asked for; add {name} to --metrics"
        else:
            try:
                metrics.append(Clip(device, clip_model) if metric is Clip else metric(device))
                continue
            except ImportError as error:
                reason = f"{error.name} is not installed; install the metrics extra"
            except Exception as error:  # each library has its own errors for a failed download
                reason = f"its weights could not be had ({first_line(error)[:160]})"
        missing |= dict.fromkeys(metric.names, reason)
    return metrics, missing
