"""A teacher put together from several places: a single file, another VAE, style LoRAs."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMScheduler

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families import family_class_of, family_of
from lcm_toolkit.families.ldm_reader import SingleFile
from lcm_toolkit.files import digest
from lcm_toolkit.loaders.marks import mark_of
from lcm_toolkit.loaders.source import LoneModel, ModelSource, lora_file_of, single_file
from lcm_toolkit.models.stored_lora import StoredLora
from lcm_toolkit.settings import TeacherSettings

SD_LATENT_SCALE = 0.18215  # what an old config leaves unsaid


class Teacher(ModelSource):
    """Its `folder` holds the configs and tokenizers; weights may come from elsewhere."""

    def __init__(self, settings: TeacherSettings) -> None:
        self.settings, path = settings, single_file(settings.teacher)
        self.file = SingleFile(path) if path else None
        if self.file is None:
            if settings.teacher_config:
                raise ToolkitError("--teacher-config is only for a teacher in a single file.")
            super().__init__(settings.teacher)
        elif self.file.family is None:
            raise ToolkitError(f"{path} is not a whole SD1.x, SD2.x or SDXL base checkpoint.")
        elif not (settings.vae or self.file.has_vae):
            raise ToolkitError(f"{path} holds no VAE; give one with --vae.")
        else:
            super().__init__(settings.teacher_config or self._written_configs(self.file))
            self.name = settings.teacher
            self.index = self.index | {"safety_checker": None, "feature_extractor": None}
        if not self.has("text_encoder") and (
            settings.vae or settings.style_lora or settings.negative_prompt
        ):
            raise ToolkitError("A pixel teacher takes no --vae, --style-lora or --negative-prompt.")
        self._vae: LoneModel | SingleFile | None = None
        if settings.vae and (vae_file := single_file(settings.vae)):
            self._vae = SingleFile(vae_file)
        elif settings.vae:
            self._vae = LoneModel(settings.vae, "vae", "AutoencoderKL", self.variants)
        self.max_sequence_length = settings.max_sequence_length
        if self.max_sequence_length and not family_class_of(self).usual_text_length:
            raise ToolkitError(
                f"{self.name} reads a fixed length; leave out --max-sequence-length."
            )
        # The last layers of the text encoder that --clip-skip leaves out.
        self.skipped_layers = 0
        if settings.clip_skip:
            self.skipped_layers = family_class_of(self).skipped_text_layers(
                self, settings.clip_skip
            )

    def _written_configs(self, file: SingleFile) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="lcm_toolkit-configs-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        file.write_configs(folder)
        return folder

    @property
    def is_one_file(self) -> bool:
        """Whether its configs and vocabulary follow from its file."""
        return bool(self.file and not self.settings.teacher_config)

    def config(self, component: str) -> dict[str, Any]:
        return super().config(component) | (
            self.file.config_changes(component) if self.file else {}
        )

    @cached_property
    def weighted(self) -> list[str]:
        """The components that a single file, a VAE or a style may supply or change."""
        family = family_class_of(self)
        return [x for x in (family.component, "vae", *family.text_encoders) if self.has(x)]

    @cached_property
    def styles(self) -> list[tuple[StoredLora, float]]:
        """Each style LoRA and its weight."""
        pairs = zip(self.settings.style_lora, self.settings.style_weights, strict=True)
        return [(StoredLora(lora_file_of(name), family_of(self)), weight) for name, weight in pairs]

    def load(self, component: str, dtype: torch.dtype = torch.float32) -> Any:
        if component == "scheduler":
            return self._corrected(super().load(component))
        if component == "vae" and isinstance(self._vae, SingleFile):
            return self._vae.load(self, component, dtype)
        if component == "vae" and isinstance(self._vae, LoneModel):
            return self._fitted(self._vae.load(component, dtype))
        if component not in self.weighted:
            return super().load(component, dtype)
        model = self._as_stored(component, dtype)
        for style, weight in self.styles:
            style.merge_into(model, component, weight)
        if component == "text_encoder" and self.skipped_layers:
            # A residual layer of zeros passes its input on, in any program that loads it.
            for parameter in model.encoder.layers[-self.skipped_layers :].parameters():
                parameter.data = torch.zeros_like(parameter)
        return model

    def _as_stored(self, component: str, dtype: torch.dtype) -> Any:
        return (
            self.file.load(self, component, dtype) if self.file else super().load(component, dtype)
        )

    def weights_digest(self, component: str) -> str:
        if component == "vae" and self._vae:
            return (
                self._vae.digest
                if isinstance(self._vae, SingleFile)
                else self._vae.fingerprint("vae")
            )
        own = self.file.digest if self.file else super().weights_digest(component)
        if component == "text_encoder" and self.skipped_layers:
            own += f"+skip{self.skipped_layers}"
        return own if component == "vae" else own + self.style_digest

    @cached_property
    def style_digest(self) -> str:
        return "".join(f"+{weight}*{digest(style.files)}" for style, weight in self.styles)

    def download_size(self, components: Sequence[str]) -> int:
        own = [x for x in components if not (self.file or (x == "vae" and self._vae))]
        vae = self._vae.download_size(["vae"]) if isinstance(self._vae, LoneModel) else 0
        return super().download_size(own) + vae

    def marks(self) -> dict[str, Any]:
        """Its locations, with a mark in place of each that is local."""

        def marked(name: str, files: Any) -> Any:
            place = Path(name)
            if not place.is_absolute():
                return name
            return mark_of(place, [place]) if place.is_file() else mark_of(place.resolve(), files())

        settings, vae = self.settings, self._vae
        own = [x for x in self.weighted if not (x == "vae" and vae)]
        marks = {
            "teacher": marked(settings.teacher, lambda: [*self.weight_files(x) for x in own]),
            "style_lora": [marked(x, lambda x=x: [lora_file_of(x)]) for x in settings.style_lora],
        }
        if settings.vae:
            marks["vae"] = marked(settings.vae, lambda: vae.weight_files("vae"))  # type: ignore[union-attr]
        if settings.teacher_config:
            configs = [self.folder_of(x) / "config.json" for x in own]
            marks["teacher_config"] = marked(settings.teacher_config, lambda: configs)
        return marks

    def _corrected(self, scheduler: Any) -> Any:
        chosen = {
            "prediction_type": self.settings.prediction_type,
            "rescale_betas_zero_snr": self.settings.zero_snr,
        }
        changes = self.file.prediction() if self.file else {}
        changes |= {name: value for name, value in chosen.items() if value is not None}
        changes = {k: v for k, v in changes.items() if v != scheduler.config.get(k, False)}
        return reconfigured(scheduler, changes) if changes else scheduler

    def _fitted(self, vae: Any) -> Any:
        """The network decides how latents are scaled, whatever another VAE's config says."""
        own = self.config("vae")
        shape = (len(own["block_out_channels"]), own.get("latent_channels", 4))
        if (len(vae.config.block_out_channels), vae.config.latent_channels) != shape:
            raise ToolkitError(f"The latents of {self.settings.vae} do not fit this teacher.")
        vae.register_to_config(scaling_factor=own.get("scaling_factor", SD_LATENT_SCALE))
        return vae


class WithOtherNetwork(Teacher):
    """A file or repository that holds only a denoising network, with its base's other parts."""

    def __init__(self, settings: TeacherSettings, name: str | Path) -> None:
        self._component = ""
        super().__init__(settings)
        family, file = family_class_of(self), single_file(name)
        part, base = family.component, self.config(family.component)
        self._network: SingleFile | LoneModel
        if file:
            self._network = SingleFile(file)
            self._config = base | self._network.config_changes(part)
        else:
            self._network = LoneModel(name, part, str(self.class_name(part)), self.variants)
            self._config = self._network.config(part)
        self._component = part
        if any(self._config.get(key) != base.get(key) for key in family.base_keys):
            raise ToolkitError(f"The network {name} does not fit the base model {self.name}.")

    def config(self, component: str) -> dict[str, Any]:
        return self._config if component == self._component else super().config(component)

    def _as_stored(self, component: str, dtype: torch.dtype) -> Any:
        if component != self._component:
            return super()._as_stored(component, dtype)
        if isinstance(self._network, SingleFile):
            return self._network.load(self, component, dtype)
        return self._network.load(component, dtype)


def reconfigured(scheduler: Any, changes: dict[str, Any]) -> Any:
    # SD1.5's own scheduler class knows nothing of zero SNR.
    is_unable = (
        changes.get("rescale_betas_zero_snr") and "rescale_betas_zero_snr" not in scheduler.config
    )
    config = {k: v for k, v in scheduler.config.items() if k != "_use_default_values"}
    return (DDIMScheduler if is_unable else type(scheduler)).from_config(config | changes)
