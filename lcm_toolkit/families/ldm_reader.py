"""Reading an SD checkpoint, or one of its parts, from one .safetensors file."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.single_file_utils import (
    SingleFileComponentError,
    create_diffusers_clip_model_from_ldm,
)
from torch import Tensor

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.families.ldm_configs import FIRST_WIDTH, STANDARD, write_description
from lcm_toolkit.families.ldm_names import renamed
from lcm_toolkit.files import digest, parse_json, read_text
from lcm_toolkit.loaders.lora_file import PICKLES
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.loaders.weights import open_safetensors, read_tensors

# Our exports describe their own architecture in this field of the header.
CONFIGS_FIELD = "lcm_toolkit.configs"
# The prefix of a family's text encoder, and the family.
FAMILIES = {
    "conditioner.embedders.1.model.": "sdxl",
    "cond_stage_model.model.": "sd2",
    "conditioner.embedders.0.model.": "sd2",  # as SD-Turbo has it
    "cond_stage_model.transformer.": "sd1",
}
PREFIXES = {
    "unet": ("model.diffusion_model.",),
    "vae": ("first_stage_model.",),
    "text_encoder": ("cond_stage_model.", "conditioner.embedders.0."),
    "text_encoder_2": ("conditioner.embedders.1.",),
}
FIRST_LAYERS = ("model.diffusion_model.input_blocks.0.0.weight", "conv_in.weight")
GUIDANCE_INPUT = "time_embedding.cond_proj.weight"
SDXL_ONLY = "model.diffusion_model.label_emb.0.0.weight"
# Other tools' names for a text encoder's weights, and those that diffusers reads.
TEXT_NAMES = {
    r"^(cond_stage_model\.transformer\.)(?!text_model\.)": r"\1text_model.",
    r"^conditioner\.embedders\.0\.model\.": "cond_stage_model.model.",
}
# ComfyUI tells SD2's v-prediction models from its epsilon ones by this tensor's std.
SD2_TELLTALE = "model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias"
SD2_V_STD = 0.09


class SingleFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.suffix.lower() in PICKLES:
            raise ToolkitError(
                f"{path} is not a .safetensors file; pickled checkpoints can run code."
            )
        self._file = open_safetensors(path)
        self.keys, self.header = set(self._file.keys()), self._file.metadata() or {}

    @cached_property
    def digest(self) -> str:
        return digest([self.path])

    @cached_property
    def family(self) -> str | None:
        """None for anything but a whole checkpoint."""
        prefixes = (
            prefix for prefix in FAMILIES if any(key.startswith(prefix) for key in self.keys)
        )
        family = FAMILIES.get(next(prefixes, ""))
        return None if family == "sd2" and SDXL_ONLY in self.keys else family  # the refiner

    @cached_property
    def first_layer(self) -> list[int] | None:
        """The shape of its U-Net's first convolution, if it holds a U-Net."""
        shapes = (self._file.get_slice(x).get_shape() for x in FIRST_LAYERS if x in self.keys)
        return next(shapes, None)

    @property
    def has_vae(self) -> bool:
        return any(key.startswith(PREFIXES["vae"]) for key in self.keys)

    @property
    def has_configs(self) -> bool:
        return CONFIGS_FIELD in self.header

    def write_configs(self, folder: Path) -> None:
        """Its own, or else its family's."""
        if self.has_configs:
            try:
                return write_description(parse_json(self.header[CONFIGS_FIELD], self.path), folder)
            except (KeyError, TypeError, ValueError) as error:
                raise ToolkitError(f"The header of {self.path} is damaged.") from error
        if self.first_layer and self.first_layer[0] != FIRST_WIDTH:
            raise ToolkitError(
                f"{self.path} is not of the usual size; give a diffusers folder or Hub id with its "
                "configs as --teacher-config."
            )
        description = STANDARD[str(self.family)]
        if self.family == "sd2" and self.prediction().get("prediction_type") == "epsilon":
            description = description | {"unet": description["unet"] | {"sample_size": 64}}
        return write_description(description, folder)

    def config_changes(self, component: str) -> dict[str, Any]:
        """What the shapes of its weights say, whatever a config does."""
        if component != "unet" or not self.first_layer:
            return {}
        has_input = GUIDANCE_INPUT in self.keys
        width = self._file.get_slice(GUIDANCE_INPUT).get_shape()[1] if has_input else None
        return {"in_channels": self.first_layer[1], "time_cond_proj_dim": width}

    def prediction(self) -> dict[str, Any]:
        """The scheduler settings that the file reveals; `from_single_file` ignores them."""
        found: dict[str, Any] = {"rescale_betas_zero_snr": True} if "ztsnr" in self.keys else {}
        stated, sidecar = (
            self.header.get("modelspec.prediction_type"),
            self.path.with_suffix(".yaml"),
        )
        if "v_pred" in self.keys or stated:
            is_v = "v_pred" in self.keys or stated == "v"
        elif sidecar.is_file():
            is_v = bool(re.search(r"^\s*parameterization:\s*[\"']?v\b", read_text(sidecar), re.M))
        elif self.family == "sd2" and self.first_layer and self.first_layer[1] > 4:
            is_v = False  # its inpainting model
        elif self.family == "sd2" and SD2_TELLTALE in self.keys:
            is_v = self._file.get_tensor(SD2_TELLTALE).float().std(correction=0) > SD2_V_STD
        else:
            return found
        return found | {"prediction_type": "v_prediction" if is_v else "epsilon"}

    def load(self, configs: ModelSource, component: str, dtype: torch.dtype) -> Any:
        prefixes = PREFIXES[component] if self.family else ("",)  # a part may have its own file
        loader, weights = (
            configs.component_class(component),
            read_tensors([self.path], dtype, prefixes),
        )
        place = {"config": str(configs.folder), "subfolder": component}
        try:
            if component.startswith("text_encoder"):
                model = create_diffusers_clip_model_from_ldm(
                    loader, _usual_text_names(weights), torch_dtype=dtype, **place
                )
            else:
                changes = self.config_changes(component)
                model = loader.from_single_file(weights, dtype=dtype, **place, **changes)
        except (KeyError, ValueError, RuntimeError, SingleFileComponentError) as error:
            raise self._misfit(component, first_line(error)[:200]) from error
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                raise self._misfit(component, f"it lacks the weight {name}")
        return model.requires_grad_(False).eval()

    def _misfit(self, component: str, reason: str) -> ToolkitError:
        return ToolkitError(
            f"The {component} in {self.path} does not fit the model's configs ({reason}); for an "
            "unusual architecture, give --teacher-config."
        )


def _usual_text_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {renamed(name, TEXT_NAMES): x for name, x in weights.items()}
    for name in [name for name in weights if name.endswith(".model.text_projection.weight")]:
        weights[name.removesuffix(".weight")] = weights.pop(name).T  # open_clip's is transposed
    return weights
