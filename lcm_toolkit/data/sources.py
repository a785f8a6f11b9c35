"""Working out what --data names: prompts, a folder, shards or a Hub data set."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from lcm_toolkit.data.captions import METADATA_FILES, is_system_file, pair_up
from lcm_toolkit.data.examples import Dataset, Example, clean_caption, numbered_lines
from lcm_toolkit.data.shards import SHARD_SUFFIXES, read_shards
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.loaders.repository import Repository
from lcm_toolkit.loaders.source import BUNDLED_FOLDER, HUB_ID, ModelSource

GENERAL_PROMPTS = Path(__file__).with_name("prompts.txt")
BRACE_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
MAX_SHARDS = 100_000


def default_prompts(teacher: ModelSource) -> Path:
    """The bundled teacher knows few words, so it brings a list of its own."""
    return BUNDLED_FOLDER / "prompts.txt" if teacher.folder == BUNDLED_FOLDER else GENERAL_PROMPTS


def read_dataset(data: str | Path | None, reads_text: bool, seed: int = 0) -> Dataset:
    """`None` is for an unconditional teacher, which generates from noise alone."""
    if data is None:
        return Dataset([Example("", None, "")])
    dataset = _read(str(data), reads_text, seed)
    if dataset.examples:
        return dataset
    if "no caption" in dataset.skipped.values():
        raise ToolkitError(
            f"No image in {data} has a caption: put a .txt file of the same name beside each, or "
            "list them in metadata.jsonl."
        )
    raise ToolkitError(f"{data} holds no images; for prompts alone, name their .txt file.")


def read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() not in ("", ".txt"):
        raise ToolkitError(f"{path} must be a .txt file with one prompt per line.")
    prompts = [clean_caption(line, where) for where, line in numbered_lines(path)]
    if not prompts:
        raise ToolkitError(f"{path} holds no prompts.")
    return prompts


def _read(name: str, reads_text: bool, seed: int) -> Dataset:
    path = Path(name)
    if name.startswith("pipe:") or "://" in name:
        raise ToolkitError("--data takes no commands or URLs: name local files, or a Hub data set.")
    if path.is_dir():
        return _read_folder(path, reads_text, seed)
    if path.is_file() and path.name.lower() in METADATA_FILES:
        return _read_folder(path.parent, reads_text, seed)
    if _is_shard(name):
        return read_shards(_expand(name), Path, reads_text, seed)
    if path.exists():
        if not reads_text:
            raise ToolkitError(
                f"{name} holds no images, and an unconditional model reads no prompts."
            )
        return Dataset([Example(prompt, None, prompt) for prompt in read_prompts(path)])
    if HUB_ID.fullmatch(name) and path.suffix.lower() != ".txt":
        return _read_hub(name, reads_text, seed)
    raise ToolkitError(f"There is no file or folder {name}.")


def _is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES) and not name.lower().endswith(METADATA_FILES)


def _training_shards(names: list[str]) -> list[str]:
    """Leave out the test and validation splits, where a `train` one is marked."""
    shards = sorted(filter(_is_shard, names))
    return [name for name in shards if re.search(r"(^|[/_.-])train(ing)?[/_.-]", name)] or shards


def _expand(pattern: str) -> list[str]:
    """Expand `{00..12}` ranges and wildcards. Every file of a range must exist."""
    if Path(pattern).exists():
        return [pattern]
    if span := BRACE_RANGE.search(pattern):
        numbers = range(int(span[1]), int(span[2]) + 1)
        if not 0 < len(numbers) <= MAX_SHARDS:
            raise ToolkitError(
                f"The range {span[0]} must count upward, to at most {MAX_SHARDS:,} shards."
            )
        names = (pattern.replace(span[0], str(number).zfill(len(span[1])), 1) for number in numbers)
        return [file for name in names for file in _expand(name)]
    if files := sorted(glob.glob(pattern)):  # noqa: PTH207 (the pattern is a whole path)
        return files
    raise ToolkitError(f"There is no file {pattern}.")


def _read_folder(folder: Path, reads_text: bool, seed: int) -> Dataset:
    files = dict(_walk(folder))
    dataset, shards = pair_up(files, reads_text), _training_shards(list(files))
    if dataset.examples or not shards:
        dataset.skipped |= {str(files[name]): "a shard among loose images" for name in shards}
        return dataset
    return read_shards(shards, files.__getitem__, reads_text, seed)


def _walk(folder: Path) -> Iterator[tuple[str, Path]]:
    """Files by relative name, less hidden and system ones. Linked folders count once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        place = Path(parent)
        is_a_run = place != folder and {"run.json", "config.yaml"} <= set(
            names
        )  # its sheets are not data
        if place.resolve() in seen or is_a_run:
            folders.clear()
            continue
        seen.add(place.resolve())
        folders[:] = sorted(name for name in folders if not is_system_file(name))
        inside = "".join(f"{part}/" for part in place.relative_to(folder).parts)
        yield from ((inside + name, place / name) for name in names if not is_system_file(name))


def _read_hub(repo_id: str, reads_text: bool, seed: int) -> Dataset:
    repository = Repository(repo_id, "dataset", ["README.md"])
    if shards := _training_shards(list(repository.files)):
        return read_shards(shards, lambda name: repository.fetch([name])[0], reads_text, seed)
    repository.fetch(list(repository.files))
    return _read_folder(repository.folder, reads_text, seed)
