"""Tensors on disk, one file per entry, named by a digest of all that determines them."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import atomic
from lcm_toolkit.loaders.weights import is_whole_safetensors

FORMAT_VERSION = 1


def cache_key(*determinants: Any) -> str:
    return hashlib.sha256(json.dumps(determinants).encode()).hexdigest()[:32]


class Cache:
    """Safe to share between processes and runs, to interrupt, and to delete between runs."""

    def __init__(self, folder: Path | None) -> None:
        root = folder or Path(constants.HF_ASSETS_CACHE) / "lcm_toolkit"
        self.folder = root / f"v{FORMAT_VERSION}"

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def __contains__(self, key: str) -> bool:
        return is_whole_safetensors(self._path(key))

    def size_of(self, keys: Iterable[str]) -> int:
        return sum(self._path(key).stat().st_size for key in keys)

    def __getitem__(self, key: str) -> dict[str, Tensor]:
        path = self._path(key)
        try:
            return load(path.read_bytes())
        except (OSError, SafetensorError) as error:
            path.unlink(missing_ok=True)
            raise ToolkitError(
                f"The cache entry {path} is missing or damaged; repeat the command to rebuild it "
                "(all processes must share one --cache-dir)."
            ) from error

    def shape_of(self, key: str, name: str) -> tuple[int, ...]:
        return tuple(self[key][name].shape)

    def __setitem__(self, key: str, tensors: dict[str, Tensor]) -> None:
        with atomic(self._path(key), durable=False) as partial:
            partial.write_bytes(save({name: x.cpu().contiguous() for name, x in tensors.items()}))


def free_space(path: Path) -> int:
    """Free bytes on the disk where `path` is, or will be."""
    return shutil.disk_usage(next(p for p in [path, *path.parents] if p.exists())).free
