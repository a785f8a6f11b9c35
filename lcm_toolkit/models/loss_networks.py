"""Small networks that weigh or measure a flow-map loss."""

from pathlib import Path

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional
lazy from torchmetrics.functional.image import lpips

from lcm_toolkit.errors import ToolkitError, first_line

TIME_FEATURES, TIME_SCALE = 128, 30
LPIPS_SIDE = 224


class LogVariance(nn.Linear):
    """Learns the logarithm of the loss at each position of the path (arXiv 2312.02696)."""

    def __init__(self) -> None:
        super().__init__(TIME_FEATURES, 1)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, positions: Tensor) -> Tensor:
        return super().forward(get_timestep_embedding(TIME_SCALE * positions, TIME_FEATURES))[:, 0]


class Lpips:
    """On VGG, with images enlarged as the consistency models' authors did."""

    def __init__(self, device: torch.device) -> None:
        try:  # the metric around this network reads values back, which a CUDA graph cannot
            self.network = lpips._NoTrainLpips(pretrained=False, net="vgg")
        except OSError as error:
            raise ToolkitError(f"Cannot fetch LPIPS's VGG weights: {first_line(error)}.") from error
        # Part of the installed package, in a format too old for torch's restricted loader.
        file = Path(lpips.__file__).with_name("lpips_models") / "vgg.pth"
        self.network.load_state_dict(torch.load(file, "cpu", weights_only=False), strict=False)
        self.network.requires_grad_(False).eval().to(device)

    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        images = (
            functional.interpolate(x.expand(-1, 3, -1, -1), LPIPS_SIDE, mode="bilinear")
            for x in (prediction, target)
        )
        return self.network(*images).flatten()
