"""Stable Diffusion 1.x and 2.x."""

import json
import re
from typing import Any, ClassVar

import diffusers
import torch
from torch import Tensor

from lcm_toolkit.diffusion.guidance import bake_guidance
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families.base import Condition, LoraFactors, rows_of
from lcm_toolkit.families.ldm_configs import description_of
from lcm_toolkit.families.ldm_names import ldm_layer
from lcm_toolkit.families.ldm_reader import CONFIGS_FIELD
from lcm_toolkit.families.ldm_writer import checkpoint_tensors
from lcm_toolkit.families.unet import UNetFamily
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_sd import FewStepPipeline

SD2_TEXT_WIDTH = 1024
# Parts of diffusers' class names.
TASK_NAMES = {"text-to-image": "", "image-to-image": "Img2Img", "inpainting": "Inpaint"}
# Besides diffusers' own: kohya's and ComfyUI's.
TEXT_LORA_PREFIXES = {
    "text_encoder": (
        "lora_te_",
        "lora_te1_",
        *(f"text_encoders.clip_{x}.transformer." for x in "lh"),
    ),
    "text_encoder_2": ("lora_te2_", "text_encoders.clip_g.transformer."),
}


class StableDiffusion(UNetFamily):
    name = "sd"
    pipeline_name = "StableDiffusionPipeline"
    guidance_scale = 7.5
    takes_timestep_cond = True
    has_single_files = True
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
    def title(self) -> str:
        return "SD2.x" if self.config.cross_attention_dim == SD2_TEXT_WIDTH else "SD1.x"

    @property
    def only_inpaints(self) -> bool:
        return self.config.in_channels == 2 * self.config.out_channels + 1

    @classmethod
    def skipped_text_layers(cls, source: ModelSource, clip_skip: int) -> int:
        config = source.config("text_encoder")
        usual = 2 if config.get("hidden_act") == "gelu" else 1  # SD2 is stored without its last
        if clip_skip >= (limit := config["num_hidden_layers"] + usual):
            raise ToolkitError(f"--clip-skip must be below {limit} for {source.name}.")
        return max(0, clip_skip - usual)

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

    def lora_names(self, component: str, path: str) -> list[str]:
        if component == self.component:
            prefixes = super().lora_names(component, "")
            # Early diffusers called attention's last layer `to_out`.
            paths = {path, ldm_layer(path, self.config) or path, path.replace("to_out.0", "to_out")}
        else:
            prefixes = [f"{component}.", *TEXT_LORA_PREFIXES[component]]
            bare = path.removeprefix("text_model.")
            paths = {bare, re.sub(r"\b([qkv]|out)_proj", r"to_\1", bare)}
            paths |= {f"text_model.{x}" for x in paths}
        return [prefix + x for prefix in prefixes for x in paths]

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
        return header | (
            kohya if is_lora else {CONFIGS_FIELD: json.dumps(description_of(self.source))}
        )

    def kohya_family(self) -> dict[str, str]:
        """A1111 hides a LoRA whose header does not name the loaded model's family."""
        return {"ss_v2": "True"} if self.config.cross_attention_dim == SD2_TEXT_WIDTH else {}

    def single_file_tensors(self, network: Any, guidance_scale: float) -> dict[str, Tensor]:
        """Matrices are fp16. Biases stay fp32, since one of them holds the guidance."""
        if network.time_embedding.cond_proj is not None:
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
