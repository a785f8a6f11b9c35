"""A model's files, in a local folder or on the Hub. No code among them is ever run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from diffusers import ModelMixin
from safetensors import SafetensorError

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import digest, read_json
from lcm_toolkit.loaders.repository import Repository
from lcm_toolkit.loaders.weights import read_model
from lcm_toolkit.pipelines.scheduling_few_step import training_of
from lcm_toolkit.settings import BUNDLED

BUNDLED_FOLDER = Path(__file__).resolve().parents[1] / "demo" / "teacher"
LORA_FILE = "pytorch_lora_weights.safetensors"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_FILE = re.compile(rf"({HUB_ID.pattern})/(.+\.safetensors)")
# Where model_index.json may point. Anything else would be a repository's own code.
LIBRARIES = {
    "diffusers": "diffusers",
    "transformers": "transformers",
    "stable_diffusion": "diffusers.pipelines.stable_diffusion",
    # Our exports carry copies of these, which are never the ones that run.
    "scheduling_flow_map": "lcm_toolkit.pipelines.scheduling_flow_map",
    "sit": "lcm_toolkit.pipelines.sit",
}
# A component's weight files, by variant.
WEIGHT_FILES = {
    "full": ("*model.safetensors", "*model-*-of-?????.safetensors"),
    "fp16": ("*model.fp16*.safetensors",),
    "bin": ("*model.bin",),
    "fp16.bin": ("*model.fp16.bin",),
}
# No LoRA without that word in its name is fetched above this size: it would be a checkpoint.
MAX_UNNAMED_LORA = 1_900_000_000


@dataclass
class Variants:
    """Which of a component's weight files are read. Cached ones come before any download."""

    # Whether fp16 files suffice even for what is not loaded in half precision.
    half: bool = False
    # By component. A choice stands, so that a run's digests and weights agree.
    chosen: dict[str, str] = field(default_factory=dict)


class ModelSource:
    """Configs are fetched at once, and each component's weights on first use."""

    # The most tokens of a prompt, where that is not its pipeline's default.
    max_sequence_length: int | None = None

    def __init__(self, name: str | Path, variants: Variants | None = None) -> None:
        self.name, self.variants = str(name), variants or Variants()
        self.repo_id: str | None = None
        self._repository: Repository | None = None
        self._digests: dict[str, str] = {}
        path = Path(name).expanduser()
        if self.name == BUNDLED:
            self.folder = BUNDLED_FOLDER
        elif path.is_dir():
            self.folder = path.resolve()
            self.name = str(self.folder)
        elif path.exists():
            raise ToolkitError(f"{name} is a file; give a diffusers folder or a Hub id.")
        elif HUB_ID.fullmatch(self.name):
            self._repository = Repository(
                self.name, "model", ["*.json", "tokenizer*/*", "README.md"]
            )
            self.repo_id, self.folder = self.name, self._repository.folder
        else:
            raise ToolkitError(f"There is no folder {name}, and it is not a Hub id (owner/name).")

    @cached_property
    def index(self) -> dict[str, Any]:
        if not self.is_pipeline:
            raise ToolkitError(f"{self.name} is not a diffusers pipeline: no model_index.json.")
        return read_json(self.folder / "model_index.json")

    @property
    def is_pipeline(self) -> bool:
        return (self.folder / "model_index.json").is_file()

    @property
    def is_lone_model(self) -> bool:
        config = self.folder / "config.json"
        return config.is_file() and "_class_name" in read_json(config)

    def has(self, component: str) -> bool:
        entry = self.index.get(component)
        return isinstance(entry, list) and entry[0] is not None

    def class_name(self, component: str) -> str | None:
        return self.index[component][1] if self.has(component) else None

    @property
    def has_flow_map_scheduler(self) -> bool:
        return self.class_name("scheduler") == "FlowMapScheduler"

    @cached_property
    def training(self) -> dict[str, Any]:
        """What a student's scheduler says that it was trained for."""
        return training_of(self.load("scheduler"))

    def component_class(self, component: str) -> Any:
        if not self.has(component):
            raise ToolkitError(f"{self.name} has no {component}.")
        library, name = self.index[component]
        name = name.replace("FeatureExtractor", "ImageProcessor")  # transformers' former name
        if library not in LIBRARIES or not hasattr(import_module(LIBRARIES[library]), name):
            raise ToolkitError(
                f"{self.name} needs the custom class {library}.{name} for its {component}, "
                "and lcm_toolkit runs no code from a model."
            )
        return getattr(import_module(LIBRARIES[library]), name)

    def config(self, component: str) -> dict[str, Any]:
        return read_json(self.folder_of(component) / "config.json")

    def skeleton(self, component: str) -> Any:
        """A model without weights."""
        kind, config = self.component_class(component), self.config(component)
        with torch.device("meta"):
            if issubclass(kind, ModelMixin):
                return kind.from_config(config)
            return kind(kind.config_class.from_dict(config))

    def load(self, component: str, dtype: torch.dtype = torch.float32) -> Any:
        """Load a model (frozen), a tokenizer or a scheduler."""
        loader, folder = self.component_class(component), self.folder_of(component)
        if not folder.is_dir():
            raise ToolkitError(f"{self.name} has no {component} folder.")
        try:
            if not issubclass(loader, torch.nn.Module):
                return loader.from_pretrained(folder)
            files = self.weight_files(component, dtype != torch.float32)
            is_safetensors = files[0].suffix == ".safetensors"
            config = read_json(folder / "config.json")
            if is_safetensors and "quantization_config" not in config:
                model, missing = read_model(loader, config, files, dtype)
            else:
                model, found = loader.from_pretrained(
                    folder,
                    dtype=dtype,
                    variant="fp16" if ".fp16" in files[0].name else None,
                    use_safetensors=is_safetensors,
                    output_loading_info=True,
                )
                missing = found["missing_keys"]
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise ToolkitError(
                f"Cannot load the {component} of {self.name}: {first_line(error)}."
            ) from error
        if missing:
            raise ToolkitError(f"The {component} of {self.name} lacks the weight {min(missing)}.")
        return model.requires_grad_(False).eval()

    def downscale(self) -> int:
        return 2 ** (len(self.config("vae")["block_out_channels"]) - 1) if self.has("vae") else 1

    def weights_digest(self, component: str) -> str:
        """The same for the same weight files, wherever they are and whatever their commit."""
        if component not in self._digests:
            self._digests[component] = digest(self.weight_files(component))
        return self._digests[component]

    @cache  # noqa: B019 (few sources exist, and they hold no tensors)
    def fingerprint(self, *components: str) -> str:
        """Changes whenever the weights, config or vocabulary of these components do."""
        parts = []
        for component in components:
            folder = self.folder_of(component)
            parts.append(digest(sorted([*folder.glob("[!.]*.json"), *folder.glob("merges.txt")])))
            if issubclass(self.component_class(component), torch.nn.Module):
                parts.append(self.weights_digest(component))
        return "-".join(parts)

    def folder_of(self, component: str) -> Path:
        """Early pixel pipelines keep their network and scheduler at the top level."""
        folder = self.folder / component
        return folder if folder.is_dir() or self.has("vae") else self.folder

    def marks(self) -> dict[str, Any]:
        """Where a student finds it again, by setting."""
        return {}

    def weight_files(self, component: str, half: bool = False) -> list[Path]:
        return self._fetch(self._weight_names(component, half))

    def download_size(self, components: Sequence[str]) -> int:
        """The bytes of their weights that the cache lacks."""
        if not (hub := self._repository):
            return 0
        models = (x for x in components if issubclass(self.component_class(x), torch.nn.Module))
        names = (name for x in models for name in self._weight_names(x, half=False))
        return sum(entry.size for x in names if (entry := hub.files[x]) and not hub.is_cached(x))

    def _weight_names(self, component: str, half: bool) -> list[str]:
        inside, variants = self.folder_of(component).relative_to(self.folder), self.variants
        found = {
            variant: names
            for variant, patterns in WEIGHT_FILES.items()
            if (names := self._matching([(inside / x).as_posix() for x in patterns]))
        }
        if not found:
            raise ToolkitError(f"{self.name} has no weights for its {component}.")

        def drawbacks(variant: str) -> tuple[bool, ...]:
            return (
                variant != variants.chosen.get(component),
                bool(self._repository and not all(map(self._repository.is_cached, found[variant]))),
                variant.endswith("bin"),
                variant.startswith("fp16") != (half or variants.half),
            )

        variants.chosen[component] = min(found, key=drawbacks)
        return found[variants.chosen[component]]

    def lora_file(self) -> Path:
        """The one LoRA that it holds. Nothing else is fetched."""
        for pattern in (
            () if self.is_lone_model else (LORA_FILE, "*lora*.safetensors", "*.safetensors")
        ):
            if len(names := self._matching([pattern])) > 1:
                raise ToolkitError(
                    f"{self.name} holds several .safetensors files; name one, such as "
                    f"{self.name}/{names[0]}."
                )
            entry = names and self._repository and self._repository.files[names[0]]
            if entry and entry.size > MAX_UNNAMED_LORA and "lora" not in names[0].lower():
                raise ToolkitError(
                    f"{self.name} holds a whole checkpoint, not a LoRA; name that file as "
                    f"{self.name}/{names[0]}."
                )
            if names:
                return self._fetch(names)[0]
        raise ToolkitError(f"{self.name} holds no pipeline and no LoRA.")

    def _matching(self, patterns: Sequence[str]) -> list[str]:
        if self._repository:
            listed = map(PurePosixPath, self._repository.files)
            paths: Any = [path for path in listed if any(map(path.full_match, patterns))]
        else:
            paths = [x.relative_to(self.folder) for p in patterns for x in self.folder.glob(p)]
        return sorted({path.as_posix() for path in paths if not path.name.startswith(".")})

    def _fetch(self, names: Sequence[str]) -> list[Path]:
        return (
            self._repository.fetch(names) if self._repository else [self.folder / x for x in names]
        )


class LoneModel(ModelSource):
    """One component, in a repository of its own or in a pipeline's."""

    def __init__(
        self, name: str | Path, component: str, class_name: str, variants: Variants | None = None
    ) -> None:
        super().__init__(name, variants)
        self.index = {component: ["diffusers", class_name]}

    def folder_of(self, component: str) -> Path:
        return self.folder / component if self.is_pipeline else self.folder


def single_file(name: str | Path) -> Path | None:
    """A local file, or one on the Hub as owner/name/file.safetensors. None for anything else."""
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_file() else None
    if not (match := HUB_FILE.fullmatch(str(name))) or path.parent.is_dir():
        if path.suffix == ".safetensors" and not HUB_ID.fullmatch(str(name)):
            raise ToolkitError(f"There is no file {name}.")
        return None
    repository = Repository(match[1], "model", ["README.md", "adapter_config.json"])
    if match[2] not in repository.files:
        raise ToolkitError(f"{match[1]} has no file {match[2]}.")
    return repository.fetch([match[2]])[0]


def lora_file_of(name: str | Path) -> Path:
    """The file itself, or the one LoRA in a folder or Hub repository."""
    return single_file(name) or ModelSource(name).lora_file()
