"""Stable Diffusion 1.x and 2.x."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import diffusers
import torch
from torch import Tensor

from lcm_toolkit.diffusion.guidance import bake_guidance
from lcm_toolkit.families.base import Condition, LoraFactors, rows_of
from lcm_toolkit.families.ldm_writer import checkpoint_tensors
from lcm_toolkit.families.unet import UNetFamily
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_sd import FewStepPipeline

SD2_TEXT_WIDTH = 1024
# Parts of diffusers' class names.
TASK_NAMES = {"text-to-image": "", "image-to-image": "Img2Img", "inpainting": "Inpaint"}


class StableDiffusion(UNetFamily):
    name = "sd"
    pipeline_name = "StableDiffusionPipeline"
    guidance_scale = 7.5
    takes_timestep_cond = True
    custom_pipeline: ClassVar[Any] = FewStepPipeline
    card_template = "families/sd_card.md.jinja"

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        is_conditional = source.class_name("unet") == "UNet2DConditionModel"
        return is_conditional and all(map(source.has, ("vae", *cls.text_encoders)))

    @property
    def defaults(self) -> dict[str, Any]:
        return {}  # each method's own were published for this family

    @property
    def resolution_multiple(self) -> int:
        return max(self.downscale, 8)

    def encode_prompts(
        self, pipeline: Any, prompts: list[str], negative: bool, device: torch.device
    ) -> list[Condition]:
        return rows_of({"text": pipeline.encode_prompt(prompts, device, 1, False)[0]})

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {"encoder_hidden_states": condition["text"]}

    def condition_size(self) -> int:
        positions = self.source.config("text_encoder")["max_position_embeddings"]
        return positions * self.config.cross_attention_dim

    @classmethod
    def pipeline_class(cls, task: str = "text-to-image", controlnet: bool = False) -> Any:
        if task not in TASK_NAMES:
            return None
        ending = f"{'ControlNet' * controlnet}{TASK_NAMES[task]}Pipeline"
        return getattr(diffusers, cls.pipeline_name.replace("Pipeline", ending))

    def accepts_controlnet(self, controlnet: Any) -> bool:
        return controlnet.config.cross_attention_dim == self.config.cross_attention_dim

    @classmethod
    def load_lora(cls, source: ModelSource, file: Path, model: Any, component: str) -> None:
        loader = cls.pipeline_class()
        layout = SimpleNamespace(layers_per_block=source.config("unet").get("layers_per_block", 2))
        weights, alphas, metadata = loader.lora_state_dict(
            file.parent, weight_name=file.name, unet_config=layout, return_lora_metadata=True
        )
        if component == "unet":
            loader.load_lora_into_unet(weights, alphas, model, metadata=metadata)
        elif any(key.startswith(f"{component}.") for key in weights):
            loader.load_lora_into_text_encoder(weights, alphas, model, component, metadata=metadata)

    def lora_tensors(self, layers: dict[str, LoraFactors]) -> dict[str, Tensor]:
        """kohya's layout, which diffusers, ComfyUI and A1111 all read."""
        tensors = {}
        for path, factors in layers.items():
            key = "lora_unet_" + path.replace(".", "_")
            tensors[f"{key}.lora_down.weight"] = factors.down
            tensors[f"{key}.lora_up.weight"] = factors.up
            tensors[f"{key}.alpha"] = torch.tensor(float(factors.alpha))
        return tensors

    def file_header(self, is_lora: bool) -> dict[str, str]:
        is_v = self.schedule.config["prediction_type"] == "v_prediction"
        header = {"modelspec.prediction_type": "v" if is_v else "epsilon"}
        kohya = {"ss_network_module": "networks.lora"} | self.kohya_family()
        return header | kohya if is_lora else header

    def kohya_family(self) -> dict[str, str]:
        """A1111 hides a LoRA whose header does not name the loaded model's family."""
        return {"ss_v2": "True"} if self.config.cross_attention_dim == SD2_TEXT_WIDTH else {}

    def single_file_tensors(self, network: Any, guidance_scale: float) -> dict[str, Tensor]:
        """Matrices are fp16. Biases stay fp32, since one of them holds the guidance."""
        bake_guidance(network, guidance_scale)
        encoders, config = [self.source.load(x) for x in self.text_encoders], self.schedule.config
        tensors = checkpoint_tensors(network, self.source.load("vae"), encoders)
        markers = {
            "v_pred": config["prediction_type"] == "v_prediction",
            "ztsnr": config["rescale_betas_zero_snr"],
        }
        return {
            name: x.half() if x.ndim > 1 and x.is_floating_point() else x
            for name, x in tensors.items()
        } | {name: torch.empty(0) for name, present in markers.items() if present}
