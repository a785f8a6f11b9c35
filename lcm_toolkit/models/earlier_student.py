"""Starting a run from an existing student or LoRA: `--init`."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lcm_toolkit.diffusion.guidance import GUIDANCE_WEIGHT, bake_guidance
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families import Family
from lcm_toolkit.files import digest
from lcm_toolkit.loaders.source import ModelSource, lora_file_of, single_file
from lcm_toolkit.models.lora import factor_names
from lcm_toolkit.models.stored_lora import StoredLora


class EarlierStudent:
    def __init__(self, name: str, family: Family) -> None:
        self.name, self.family = name, family
        source = None if single_file(name) else ModelSource(name)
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
    def lora(self) -> StoredLora:
        lora = StoredLora(lora_file_of(self.name), self.family)
        if lora.layers.keys() != {self.family.component}:
            raise ToolkitError(f"--init {self.name} changes the text encoder; use --style-lora.")
        return lora

    @cached_property
    def lora_rank(self) -> int:
        """The largest among its layers; 0 for what no plain LoRA can hold."""
        if self.pipeline or self.lora.variant:
            return 0
        return max(layer.rank or 0 for layer in self.lora.layers[self.family.component].values())

    def digest(self) -> str:
        if self.pipeline:
            return self.pipeline.weights_digest(self.family.component)
        return digest(self.lora.files)

    def rank_for(self, asked: int | None, usual: int) -> int:
        """The rank of a run that can hold this student."""
        if not self.pipeline and self.lora.variant and (usual if asked is None else asked):
            raise ToolkitError(
                f"--init {self.name} is a {self.lora.variant}, which a plain LoRA cannot hold; "
                "use --lora-rank 0 with it."
            )
        if asked is None:
            return max(usual, self.lora_rank) if usual and self.lora_rank else 0
        if asked and not self.lora_rank:
            raise ToolkitError(f"--init {self.name} is a whole student; use --lora-rank 0 with it.")
        if 0 < asked < self.lora_rank:
            raise ToolkitError(
                f"--init {self.name} needs a --lora-rank of {self.lora_rank} or more."
            )
        return asked

    @torch.no_grad()
    def fill_adapters(self, student: nn.Module, frozen: nn.Module, scale: float) -> None:
        """Any further rank keeps its fresh start, which has no effect yet."""
        weights = dict(student.named_parameters())
        for path, factors in self.lora.factors(self.family.component, frozen).items():
            down, up = map(weights.get, factor_names(path))
            if down is None or up is None:
                raise ToolkitError(f"--init {self.name} adapts {path}; use --lora-rank 0 with it.")
            rank = len(factors.down)
            down[:rank] = factors.down
            up[:, :rank] = factors.up * (factors.alpha / rank / scale)

    @torch.no_grad()
    def fill_weights(self, student: Any, guidance: float, learnable: Tensor | None) -> None:
        """`learnable` marks the guidance features that the student reads, if it reads any."""
        if not self.pipeline:
            self.lora.merge_into(student, self.family.component)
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
