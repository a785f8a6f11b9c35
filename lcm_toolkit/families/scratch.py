"""What the networks that are trained here from scratch share: their pipeline, and classes."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch

from lcm_toolkit.diffusion.schedule import NoiseSchedule, flow_map_schedule
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families.base import Condition, Family, PromptEncoder, rows_of
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_flow import FewStepPipeline, class_numbers


class ScratchFamily(Family):
    """In pixels or latents, at one size. A condition's `label` is its class's number."""

    name = "flow"
    component = "unet"
    # The network's library and class, as model_index.json names them.
    network_entry: ClassVar[list[str]]
    text_encoders: ClassVar[tuple[str, ...]] = ()
    loads_lora_files = False
    takes_timestep_cond = True
    needs_flow_map_scheduler = True
    custom_pipeline = FewStepPipeline

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        is_ours = source.has_flow_map_scheduler and not source.has("text_encoder")
        return is_ours and source.class_name(cls.component) == cls.network_entry[1]

    @classmethod
    @abstractmethod
    def preset(cls, name: str, side: int) -> dict[str, Any] | None:
        """The network's config for this `--model`, if it is one of the family's."""

    @property
    def defaults(self) -> dict[str, Any]:
        return super().defaults | {"lora_rank": 0}

    def summary(self) -> str:
        classes = f"{len(self.classes):,} classes" if self.classes else "no classes"
        return f"{self.skeleton.num_parameters() / 1e6:.3g}M parameters, {classes}"

    @cached_property
    def schedule(self) -> NoiseSchedule:
        """A preset has none: its method gives it a path."""
        return flow_map_schedule(self.source.load("scheduler"))

    def noise_config(self) -> dict[str, Any]:
        return self.schedule.config if self.source.has("scheduler") else {}

    def few_step_schedule(
        self, as_lora: bool, quartered: bool = False, config: dict[str, Any] | None = None
    ) -> NoiseSchedule:
        return self.schedule

    @property
    def is_few_step(self) -> bool:
        return self.source.has("scheduler") and (
            self.schedule.sampler == "restart" or self.schedule.reads_end
        )

    @property
    def latent_shift(self) -> float:
        return self.source.training.get("latent_shift", 0.0)

    @property
    def bucket_step(self) -> int:
        return 0

    @property
    def classes(self) -> list[str]:
        return self.source.training.get("classes", [])

    def prompt_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.classes).encode()).hexdigest()

    def prompt_encoder(self, device: torch.device, dtype: torch.dtype) -> PromptEncoder:
        def encode(names: Sequence[str], negative: bool) -> list[Condition]:
            try:
                return rows_of({"label": class_numbers(list(names), self.classes)})
            except ValueError as error:
                raise ToolkitError(f"{error}.") from error

        return encode

    @classmethod
    def pipeline_class(cls, task: str = "text-to-image", controlnet: bool = False) -> Any:
        return FewStepPipeline if task == "text-to-image" and not controlnet else None

    def student_pipeline_class(self, stock: Any) -> Any:
        return stock
