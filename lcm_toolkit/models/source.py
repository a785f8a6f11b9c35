"""A model's files, in a local folder or on the Hub. No code among them is ever run."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import read_json
from lcm_toolkit.settings import BUNDLED

BUNDLED_FOLDER = Path(__file__).resolve().parents[1] / "demo" / "teacher"
LORA_FILE = "pytorch_lora_weights.safetensors"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Where model_index.json may point. Anything else would be a repository's own code.
LIBRARIES = {
    "diffusers": "diffusers",
    "transformers": "transformers",
    "stable_diffusion": "diffusers.pipelines.stable_diffusion",
    # Our exports carry copies of these, which are never the ones that run.
    "scheduling_flow_map": "lcm_toolkit.pipelines.scheduling_flow_map",
    "sit": "lcm_toolkit.pipelines.sit",
}
# A component's weight files in order of preference, with the variant that loads them.
WEIGHT_FILES = (
    (("*model.safetensors", "*model-*-of-?????.safetensors"), None),
    (("*model.fp16*.safetensors",), "fp16"),
    (("*model.bin",), None),
)


class ModelSource:
    """Configs are fetched at once, and each component's weights on first use."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        self.repo_id: str | None = None
        self._commit: str | None = None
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
            self.repo_id = self.name
            self.folder = self._download(["*.json", "tokenizer*/*", "README.md"])
            self._commit = self.folder.name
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

    def has(self, component: str) -> bool:
        entry = self.index.get(component)
        return isinstance(entry, list) and entry[0] is not None

    @property
    def has_flow_scheduler(self) -> bool:
        return self.has("scheduler") and self.index["scheduler"][1] == "FlowMapScheduler"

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

    def load(self, component: str, dtype: torch.dtype = torch.float32) -> Any:
        """Load a model (frozen), a tokenizer or a scheduler."""
        loader, folder = self.component_class(component), self.folder_of(component)
        if not folder.is_dir():
            raise ToolkitError(f"{self.name} has no {component} folder.")
        try:
            if not issubclass(loader, torch.nn.Module):
                return loader.from_pretrained(folder)
            files, variant = self._weights(component)
            model, found = loader.from_pretrained(
                folder,
                dtype=dtype,
                variant=variant,
                use_safetensors=files[0].suffix == ".safetensors",
                output_loading_info=True,
                # A mapped file would stay in memory beside the U-Net's rearranged weights.
                **({"disable_mmap": True} if component == "unet" else {}),
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise ToolkitError(
                f"Cannot load the {component} of {self.name}: {first_line(error)}."
            ) from error
        if found["missing_keys"]:
            raise ToolkitError(
                f"The {component} of {self.name} lacks the weight {min(found['missing_keys'])}."
            )
        return model.requires_grad_(False).eval()

    def downscale(self) -> int:
        return 2 ** (len(self.config("vae")["block_out_channels"]) - 1) if self.has("vae") else 1

    def weights_digest(self, component: str) -> str:
        """The same for the same weight files, wherever they are and whatever their commit."""
        if component not in self._digests:
            self._digests[component] = digest(self._weights(component)[0])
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

    def fetch(self, patterns: Sequence[str]) -> list[Path]:
        """Return the files that match, downloading them if need be."""
        if self.repo_id:
            self._download(patterns)
        matches = {file for pattern in patterns for file in self.folder.glob(pattern)}
        return sorted(file for file in matches if not file.name.startswith("."))

    def folder_of(self, component: str) -> Path:
        """Early pixel pipelines keep their U-Net and scheduler at the top level."""
        folder = self.folder / component
        return folder if folder.is_dir() or self.has("vae") else self.folder

    def _weights(self, component: str) -> tuple[list[Path], str | None]:
        inside = self.folder_of(component).relative_to(self.folder)
        for patterns, variant in WEIGHT_FILES:
            if files := self.fetch([(inside / pattern).as_posix() for pattern in patterns]):
                return files, variant
        raise ToolkitError(f"{self.name} has no weights for its {component}.")

    def _download(self, patterns: Sequence[str]) -> Path:
        with hub_errors(self.name, "model"):
            return Path(
                snapshot_download(self.name, revision=self._commit, allow_patterns=list(patterns))
            )


@contextmanager
def hub_errors(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise ToolkitError(
            f"{name} is gated: accept its terms on the Hub, then run `hf auth login`."
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise ToolkitError(
            f"{name} is neither a folder nor a Hub {kind} that you can read "
            "(`hf auth login` opens private ones)."
        ) from error
    except ToolkitError:
        raise
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        raise ToolkitError(
            f"{name} is not a folder, and the Hub did not supply it: {first_line(error)}."
        ) from error


def lora_file_of(name: str | Path) -> Path:
    """The file itself, or the one LoRA in a folder or Hub repository."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    source = ModelSource(name)
    for pattern in (LORA_FILE, "*lora*.safetensors", "*.safetensors"):
        if files := source.fetch([pattern]):
            if len(files) > 1:
                raise ToolkitError(f"{name} holds several .safetensors files; name one.")
            return files[0]
    raise ToolkitError(f"{name} holds no pipeline and no LoRA.")


def digest(files: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()
