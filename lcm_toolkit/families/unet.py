"""What the families with a diffusers U-Net share."""

import math
from functools import cached_property
from typing import Any, ClassVar

import torch
from diffusers import LCMScheduler
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from lcm_toolkit.diffusion.schedule import (
    LCM_GRID_SIZE,
    SAMPLING_STEPS,
    NoiseSchedule,
    diffusion_schedule,
    lcm_schedule,
)
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families.base import TIME_IDS, Condition, Family
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.runtime.rewrites.fuser import Fuser

# An epsilon network's errors reach its clean estimate times 1 / alpha: at most 15 in Stable
# Diffusion, but 157 at the end of DDPM's linear schedule.
MAX_ERROR_GAIN = 26


def _usual_spacing(length: int) -> int:
    return math.gcd(length, max(1, length // LCM_GRID_SIZE))


class UNetFamily(Family):
    component = "unet"
    # The layers that the published LCM-LoRAs adapt.
    lora_targets: ClassVar[tuple[str, ...]] = (
        *("to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"),
        *("conv1", "conv2", "conv_shortcut", "downsamplers.0.conv", "upsamplers.0.conv"),
        "time_emb_proj",
    )
    base_keys = ("_class_name", "cross_attention_dim", "addition_embed_type")
    rewriter = Fuser
    gpu_dtype, checkpointed_fraction = torch.float16, 0.25

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        if self.config.in_channels != self.config.out_channels and not self.only_inpaints:
            raise ToolkitError(
                f"{source.name} takes {self.config.in_channels} channels and predicts "
                f"{self.config.out_channels}, which is not supported; use a text-to-image model."
            )
        if not self.image_components and self.config.in_channels not in (1, 3):
            raise ToolkitError(f"{source.name} has no VAE, yet makes neither grey nor RGB pixels.")
        if self.skeleton.class_embedding is not None and not self.classes:
            raise ToolkitError(f"{source.name} is class-conditional, which is not supported.")

    def predict(
        self, network: Any, x: Tensor, timesteps: Tensor, condition: Condition, **extra: Tensor
    ) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return network(x, timesteps, **self.arguments(condition), **extra).sample

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {}

    def summary(self) -> str:
        config = self.schedule.config
        return config["prediction_type"] + ", zero terminal SNR" * config["rescale_betas_zero_snr"]

    @cached_property
    def schedule(self) -> NoiseSchedule:
        config = dict(self.source.load("scheduler").config)
        if "beta_schedule" not in config:
            raise ToolkitError(f"{self.source.name} has no discrete diffusion noise schedule.")
        if self.image_components:
            config["clip_sample"] = False  # latents have no fixed range
        return diffusion_schedule(config)

    def few_step_schedule(
        self, as_lora: bool, quartered: bool = False, config: dict[str, Any] | None = None
    ) -> NoiseSchedule:
        """An LCMScheduler's, less any last timesteps that are too noisy for an epsilon student.

        A LoRA file cannot set a scheduler, so it trains on all of them.
        """
        config = config or self.schedule.config
        whole, length = LCMScheduler(**config), config["num_train_timesteps"]
        spacing = _usual_spacing(length)
        usable = int((whole.alphas_cumprod.sqrt() * MAX_ERROR_GAIN >= 1).sum()) // spacing * spacing
        keeps_all = config["prediction_type"] != "epsilon" or (as_lora and self.loads_lora_files)
        if usable < length and not keeps_all:
            length, betas = usable, whole.betas[:usable].tolist()
            config = config | {"num_train_timesteps": length, "trained_betas": betas}
        if quartered and length % SAMPLING_STEPS:
            raise ToolkitError(
                f"--timesteps paper cannot quarter this teacher's {length} timesteps."
            )
        size = SAMPLING_STEPS if quartered else length // spacing
        return lcm_schedule(LCMScheduler(**config, original_inference_steps=size, steps_offset=1))

    @property
    def is_few_step(self) -> bool:
        return self.has_guidance_input

    @property
    def latent_shift(self) -> float:
        return 0.0  # their pipelines apply none

    @property
    def resolution_multiple(self) -> int:
        return self.downscale * 2 ** (len(self.skeleton.down_blocks) - 1)

    def blocks(self, network: Any) -> list[nn.Module]:
        kinds = (["resnets"], ["attentions"])
        return [x for name, x in network.named_modules() if name.split(".")[-2:-1] in kinds]

    def feature_tap(self, network: Any) -> nn.Module | None:
        return network.mid_block

    @property
    def feature_width(self) -> int:
        return self.config.block_out_channels[-1]

    def feature_map(self, output: Any, x: Tensor) -> Tensor:
        return output

    def saved_activations(self, resolution: int) -> int:
        unet, side = self.skeleton, resolution // self.downscale
        middle = [(len(unet.down_blocks) - 1, unet.mid_block)] if unet.mid_block else []
        total = 0
        for depth, block in (
            *enumerate(unet.down_blocks),
            *middle,
            *enumerate(unet.up_blocks[::-1]),
        ):
            positions = math.ceil(side / 2**depth) ** 2
            for module in block.modules():
                if isinstance(module, ResnetBlock2D):
                    total += 4 * (module.in_channels + module.out_channels) * positions
                elif isinstance(module, BasicTransformerBlock):
                    total += 34 * module.dim * positions
        return total

    def forward_flops(self, resolution: int) -> float:
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            x = torch.empty(1, *self.latent_shape(resolution))
            self.predict(self.skeleton, x, torch.zeros(1), self._blank_condition())
        return counter.get_total_flops()

    def _blank_condition(self) -> Condition:
        config, condition = self.config, {"label": torch.zeros(1, dtype=torch.long)}
        if self.reads_text:
            condition["text"] = torch.empty(self.condition_size()).view(
                1, -1, config.cross_attention_dim
            )
        if width := config.get("projection_class_embeddings_input_dim"):
            condition["pooled"] = torch.empty(1, width - 6 * config.addition_time_embed_dim)
        return condition | {TIME_IDS: torch.empty(1, 6)}
