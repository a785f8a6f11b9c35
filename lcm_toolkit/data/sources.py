"""Listing what --data holds, in an order that depends on nothing but sorted position."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import read_text

IMAGE_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".avif",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
}
CAPTION_SUFFIXES = (".txt", ".caption")
CAPTION_COLUMNS = ("text", "caption", "prompt")
METADATA = "metadata.jsonl"
MAX_CAPTION_LENGTH = 10_000


class Example(NamedTuple):
    """An image to encode or, with no image, a prompt for the teacher to draw."""

    image: Path | None
    # A caption file is read only if the run reaches its image.
    caption: str | Path

    def text(self) -> str:
        if isinstance(self.caption, str):
            return self.caption
        return clean_caption(read_text(self.caption), str(self.caption))


@dataclass
class Dataset:
    examples: list[Example]
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def has_images(self) -> bool:
        return self.examples[0].image is not None

    def digest(self) -> str:
        """Recognises the same data after a move."""
        names = (
            example.image.name if example.image else example.text() for example in self.examples
        )
        return hashlib.sha256(json.dumps(list(names)).encode()).hexdigest()


def read_dataset(path: Path | None, reads_text: bool) -> Dataset:
    if path is None:
        if reads_text:
            raise ToolkitError(
                "This teacher needs --data: a .txt file of prompts or a folder of captioned images."
            )
        return Dataset([Example(None, "")])
    if path.is_dir():
        return _read_folder(path, reads_text)
    if not path.exists():
        raise ToolkitError(f"There is no file or folder {path}.")
    if path.name.lower() == METADATA:
        return _read_folder(path.parent, reads_text)
    if not reads_text:
        raise ToolkitError("An unconditional teacher takes a folder of images, or no --data.")
    return Dataset([Example(None, prompt) for prompt in read_prompts(path)])


def read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() not in ("", ".txt"):
        raise ToolkitError(f"{path} must be a .txt file with one prompt per line.")
    prompts = [clean_caption(line, where) for where, line in _lines(path)]
    if not prompts:
        raise ToolkitError(f"{path} holds no prompts.")
    return prompts


def clean_caption(text: str, where: str) -> str:
    if len(text) > MAX_CAPTION_LENGTH:
        raise ToolkitError(f"{where} is over the limit of {MAX_CAPTION_LENGTH:,} characters.")
    return _composed(" ".join(text.split()))


def _composed(text: str) -> str:
    """macOS spells accents as separate marks, in file names and sometimes in text."""
    return unicodedata.normalize("NFC", text)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            yield f"{path}, line {number}", line


def _read_folder(folder: Path, reads_text: bool) -> Dataset:
    files = dict(sorted(_walk(folder)))
    images = {name: path for name, path in files.items() if path.suffix.lower() in IMAGE_SUFFIXES}
    if not images:
        raise ToolkitError(f"{folder} holds no images; for prompts alone, name their .txt file.")
    if not reads_text:
        return Dataset([Example(path, "") for path in images.values()])

    listed: dict[str, str] = {}
    for name, path in files.items():
        if path.name.lower() == METADATA:
            listed |= _read_metadata(path, PurePosixPath(name).parent)
    sidecars = {
        name.removesuffix(path.suffix): path
        for suffix in reversed(CAPTION_SUFFIXES)
        for name, path in files.items()
        if path.suffix.lower() == suffix
    }
    dataset = Dataset(
        [], {str(folder / name): "listed but missing" for name in listed.keys() - images}
    )
    for name, path in images.items():
        caption = listed.get(name, sidecars.get(name.removesuffix(path.suffix), sidecars.get(name)))
        if caption is None:
            dataset.skipped[str(path)] = "no caption"
        else:
            dataset.examples.append(Example(path, caption))
    if not dataset.examples:
        raise ToolkitError(
            f"No image in {folder} has a caption: put a .txt file of the same name beside each, "
            f"or list them in {METADATA}."
        )
    return dataset


def _walk(folder: Path) -> Iterator[tuple[str, Path]]:
    """Files by relative name, less hidden and system ones. Linked folders count once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        place = Path(parent)
        if place.resolve() in seen:
            folders.clear()
            continue
        seen.add(place.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        inside = PurePosixPath(place.relative_to(folder).as_posix())
        for name in names:
            if not name.startswith("."):
                yield _composed(str(inside / name)), place / name


def _read_metadata(path: Path, inside: PurePosixPath) -> dict[str, str]:
    captions: dict[str, str] = {}
    for where, line in _lines(path):
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise ToolkitError(f"{where} is not valid JSON: {error.msg}.") from error
        row = {key.strip().lower(): row[key] for key in row} if isinstance(row, dict) else {}
        caption = next((row[column] for column in CAPTION_COLUMNS if column in row), None)
        if not isinstance(row.get("file_name"), str) or not isinstance(caption, str):
            raise ToolkitError(f'{where} needs a "file_name" and a "text", both strings.')
        name = _composed(str(inside / row["file_name"].strip().replace("\\", "/")))
        caption = clean_caption(caption, where)
        if captions.setdefault(name, caption) != caption:
            raise ToolkitError(f"{where} gives {name} a second caption; keep one.")
    return captions
