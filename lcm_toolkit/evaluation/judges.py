"""Each judge turns pictures into features, and two sets of features into scores."""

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
from lcm_toolkit.models.dino import IMAGENET_MEAN, IMAGENET_SPREAD

type Features = dict[str, Tensor]


def _prepared(
    pictures: Tensor, side: int, mean: Sequence[float], spread: Sequence[float]
) -> Tensor:
    resized = functional.interpolate(pictures, (side, side), mode="bicubic", antialias=True)
    mean_and_spread = pictures.new_tensor([mean, spread]).view(2, 3, 1, 1)
    return (resized.clamp(0, 1) - mean_and_spread[0]) / mean_and_spread[1]


def _input_side(pictures: Tensor) -> int:
    """Enlarging a tiny picture to the usual 224 px would only cost time."""
    return 112 if pictures.shape[-1] <= 112 else 224


class Judge(ABC):
    """Constructing one loads trained weights or raises: none ever runs on random ones."""

    metrics: ClassVar[tuple[str, ...]]
    weights: str

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def features(self, pictures: Tensor, prompts: Sequence[str]) -> Features:
        """`pictures` are RGB in [0, 1], on the judge's device."""

    def scores(self, samples: Features, reference: Features, period: int) -> dict[str, float]:
        return {self.metrics[0]: distances.frechet_distance(samples["all"], reference["all"])}


class Patches(Judge):
    metrics = ("patch_distance",)
    weights = "none"

    def features(self, pictures: Tensor, prompts: Sequence[str]) -> Features:
        return distances.patches(
            functional.adaptive_avg_pool2d(pictures, min(64, pictures.shape[-1]))
        )

    def scores(self, samples: Features, reference: Features, period: int) -> dict[str, float]:
        return {"patch_distance": distances.patch_distance(samples, reference)}


class Dino(Judge):
    metrics = ("dino_frechet", "dino_kernel", "precision", "recall", "diversity")
    weights = "facebook/dinov2-small"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.model = Dinov2Model.from_pretrained(self.weights).eval().to(device)

    def features(self, pictures: Tensor, prompts: Sequence[str]) -> Features:
        pixels = _prepared(pictures, _input_side(pictures), IMAGENET_MEAN, IMAGENET_SPREAD)
        return {"all": self.model(pixels).pooler_output}

    def scores(self, samples: Features, reference: Features, period: int) -> dict[str, float]:
        drawn, wanted = samples["all"], reference["all"]
        return super().scores(samples, reference, period) | {
            "dino_kernel": distances.kernel_distance(drawn, wanted),
            "precision": distances.share_inside(drawn, wanted),
            "recall": distances.share_inside(wanted, drawn),
            "diversity": distances.diversity(drawn, period),
        }


class ResNet(Judge):
    """A second opinion, for students that were trained against DINOv2."""

    metrics = ("resnet_frechet",)
    weights = "resnet50.a1_in1k"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.model = (
            timm.create_model(self.weights, pretrained=True, num_classes=0).eval().to(device)
        )

    def features(self, pictures: Tensor, prompts: Sequence[str]) -> Features:
        pixels = _prepared(pictures, _input_side(pictures), IMAGENET_MEAN, IMAGENET_SPREAD)
        return {"all": self.model(pixels)}


class Inception(Judge):
    """torch-fidelity's port of the network and the resizing behind published FIDs."""

    metrics = ("fid",)
    weights = "inception-v3-compat"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.model = FeatureExtractorInceptionV3(self.weights, ["2048"]).eval().to(device)

    def features(self, pictures: Tensor, prompts: Sequence[str]) -> Features:
        return {"all": self.model((pictures * 255).round().byte())[0]}


class Clip(Judge):
    """The mean cosine between a picture and its prompt."""

    metrics = ("clip_score",)

    def __init__(self, device: torch.device, weights: str) -> None:
        super().__init__(device)
        self.weights, self.model = clip_identity(weights), ClipModel(weights, device)

    def features(self, pictures: Tensor, prompts: Sequence[str]) -> Features:
        size, mean, spread = (self.model.picture_format[key] for key in ("size", "mean", "std"))
        side = size if isinstance(size, int) else size[0]
        image = self.model.network.encode_image(_prepared(pictures, side, mean, spread))
        return {"match": functional.cosine_similarity(image, self.model.embed_text(prompts))}

    def scores(self, samples: Features, reference: Features, period: int) -> dict[str, float]:
        return {"clip_score": float(samples["match"].mean())}


JUDGES: dict[str, type[Judge]] = {"dino": Dino, "resnet": ResNet, "fid": Inception, "clip": Clip}


def load_judges(
    wanted: Sequence[str], clip_model: str, has_prompts: bool, device: torch.device
) -> tuple[list[Judge], dict[str, str]]:
    """Return the judges that can run, and for every other metric the reason why it cannot."""
    judges: list[Judge] = [Patches(device)]
    missing: dict[str, str] = {}
    for name, judge in JUDGES.items():
        if judge is Clip and not has_prompts:
            reason = "the model takes no prompts"
        elif name not in wanted:
            reason = f"not asked for; add {name} to --metrics"
        else:
            try:
                judges.append(Clip(device, clip_model) if judge is Clip else judge(device))
                continue
            except ImportError as error:
                reason = f"{error.name} is not installed; install the metrics extra"
            except Exception as error:  # each library has its own errors for a failed download
                reason = f"its weights could not be had ({first_line(error)[:160]})"
        missing |= dict.fromkeys(judge.metrics, reason)
    return judges, missing
