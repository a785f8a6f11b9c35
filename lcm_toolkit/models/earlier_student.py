"""Starting a run from an existing student or LoRA: `--init`."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lcm_toolkit.diffusion.guidance import GUIDANCE_WEIGHT, bake_guidance
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.families import Family
from lcm_toolkit.families.base import LoraFactors
from lcm_toolkit.files import digest
from lcm_toolkit.loaders.source import ModelSource, lora_file_of
from lcm_toolkit.models.lora import factor_names, load_lora
from lcm_toolkit.runtime.sharing import frozen_copy

DOWN_NAMES = ("lora_down.weight", "lora_A.weight", "lora.down.weight")


class EarlierStudent:
    def __init__(self, name: str, family: Family) -> None:
        self.name, self.family = name, family
        source = None if Path(name).is_file() else ModelSource(name)
        self.pipeline = source if source and source.is_pipeline else None
        if family.needs_flow_map_scheduler or (
            self.pipeline and self.pipeline.has_flow_map_scheduler
        ):
            raise ToolkitError(
                "--init is for students that a stock scheduler, such as LCMScheduler, samples."
            )
        if not (self.pipeline or family.loads_lora_files):
            raise ToolkitError(f"--init {name} is not a diffusers folder, as a pixel student is.")

    @cached_property
    def lora_rank(self) -> int:
        """The largest among its layers; 0 for a whole student."""
        if self.pipeline:
            return 0
        try:
            with safe_open(lora_file_of(self.name), "pt") as file:
                names = [key for key in file.keys() if key.endswith(DOWN_NAMES)]  # noqa: SIM118
                ranks = [file.get_slice(name).get_shape()[0] for name in names]
        except SafetensorError as error:
            raise ToolkitError(f"--init {self.name} is not a LoRA: {first_line(error)}.") from error
        if not names:
            raise ToolkitError(f"--init {self.name} is neither a LoRA nor a diffusers folder.")
        if any(name.startswith(("lora_te", "text_encoder")) for name in names):
            raise ToolkitError(f"--init {self.name} changes the text encoder; use --style-lora.")
        return max(ranks)

    def digest(self) -> str:
        return (
            self.pipeline.weights_digest(self.family.component)
            if self.pipeline
            else digest([lora_file_of(self.name)])
        )

    def rank_for(self, asked: int | None, usual: int) -> int:
        """The rank of a run that can hold this student."""
        if asked is None:
            return max(usual, self.lora_rank) if usual and self.lora_rank else 0
        if asked and not self.lora_rank:
            raise ToolkitError(f"--init {self.name} is a whole student; use --lora-rank 0 with it.")
        if 0 < asked < self.lora_rank:
            raise ToolkitError(
                f"--init {self.name} needs a --lora-rank of {self.lora_rank} or more."
            )
        return asked

    def _factors(self, frozen: nn.Module) -> dict[str, LoraFactors]:
        layers = load_lora(
            self.family.source, lora_file_of(self.name), frozen_copy(frozen), self.family.component
        )
        if any(layer.lora_variant for layer in layers.values()):
            raise ToolkitError(
                f"--init takes a plain LoRA, and {self.name} is a variant such as DoRA."
            )
        return {
            path: LoraFactors(
                down.weight.float(), layer.lora_B[name].weight.float(), layer.lora_alpha[name]
            )
            for path, layer in layers.items()
            for name, down in layer.lora_A.items()
        }

    @torch.no_grad()
    def fill_adapters(self, student: nn.Module, frozen: nn.Module, scale: float) -> None:
        """Any further rank keeps its fresh start, which has no effect yet."""
        weights = dict(student.named_parameters())
        for path, factors in self._factors(frozen).items():
            down, up = map(weights.get, factor_names(path))
            if down is None or up is None:
                raise ToolkitError(f"--init {self.name} adapts {path}; use --lora-rank 0 with it.")
            rank = len(factors.down)
            down[:rank] = factors.down
            up[:, :rank] = factors.up * (factors.alpha / rank / scale)

    @torch.no_grad()
    def fill_weights(
        self, student: Any, frozen: nn.Module, guidance: float, learnable: Tensor | None
    ) -> None:
        """`learnable` marks the guidance features that the student reads, if it reads any."""
        if not self.pipeline:
            for path, factors in self._factors(frozen).items():
                student.get_submodule(path).weight += factors.update().to(student.device)
            return
        network = self.pipeline.load(self.family.component)
        if network.config.get("time_cond_proj_dim") and learnable is None:
            trained = self.pipeline.training
            low, high = trained.get("guidance_range", (guidance, guidance))
            bake_guidance(network, min(max(guidance, low), high))
        stored, own = network.state_dict(), student.state_dict()
        if GUIDANCE_WEIGHT in own:
            stored.setdefault(GUIDANCE_WEIGHT, own[GUIDANCE_WEIGHT])
        if {k: x.shape for k, x in stored.items()} != {k: x.shape for k, x in own.items()}:
            raise ToolkitError(
                f"The network of --init {self.name} is not shaped like the teacher's."
            )
        if learnable is not None and stored[GUIDANCE_WEIGHT][:, ~learnable].any():
            raise ToolkitError(
                f"--init {self.name} reads all guidance features; add --guidance-boost 1."
            )
        student.load_state_dict(stored)
