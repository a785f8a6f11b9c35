"""Working out what --data names: prompts, a folder, an archive, shards or a Hub data set."""

import glob
import itertools
import math
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

lazy from braceexpand import braceexpand

from lcm_toolkit.console import say
from lcm_toolkit.data.captions import NO_CAPTION, pair_up
from lcm_toolkit.data.examples import Dataset, Example
from lcm_toolkit.data.hub import HUB_DATA, list_hub
from lcm_toolkit.data.listing import (
    METADATA_FILES,
    Listing,
    is_image,
    is_packed,
    is_shard,
    list_folder,
)
from lcm_toolkit.data.prompts import prompts_in
from lcm_toolkit.data.shards import TextTable, read_shards
from lcm_toolkit.data.splits import keep_splits
from lcm_toolkit.data.tables import Row, read_table
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.loaders.source import BUNDLED_FOLDER, ModelSource

GENERAL_PROMPTS = Path(__file__).with_name("prompts.txt")
# The list began with this many, and stored runs drew on those alone.
FIRST_GENERAL_PROMPTS = 201
HELD_OUT_EVERY = 7
# From the likeliest to hold a data set's prompts to the least.
PROMPT_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson", ".txt", ".text", ".json")
BRACE_RANGE = re.compile(r"\{(\d{1,99})\.\.(\d{1,99})\}")
MAX_SHARDS = 100_000
# Up to this many zips or compressed tars are listed whole, as folders. More are shards.
FEW_ARCHIVES = 16
# No further file of prompts is opened once there are this many.
ENOUGH_PROMPTS = 1_000_000


def default_prompts(teacher: ModelSource) -> Path:
    """The bundled teacher knows few words, so it brings a list of its own."""
    return BUNDLED_FOLDER / "prompts.txt" if teacher.folder == BUNDLED_FOLDER else GENERAL_PROMPTS


def built_in_prompts(teacher: ModelSource, recorded_digest: str | None = None) -> Dataset:
    """Some are held out, except from a stored run whose digest shows that it trained on them."""
    every = read_dataset(default_prompts(teacher), reads_text=True).examples
    for former in (Dataset(every), Dataset(every[:FIRST_GENERAL_PROMPTS])):
        if former.digest() == recorded_digest:
            return former
    trained = [example for index, example in enumerate(every) if index % HELD_OUT_EVERY]
    return Dataset(trained, held_out=every[::HELD_OUT_EVERY])


def read_dataset(data: str | Path | None, reads_text: bool, seed: int = 0) -> Dataset:
    """`None` is for an unconditional teacher, which generates from noise alone."""
    if data is None:
        return Dataset([Example("", None, "")])
    dataset = _read(str(data), reads_text, seed)
    if dataset.examples:
        return dataset
    if dataset.hint:
        raise ToolkitError(dataset.hint)
    if NO_CAPTION in dataset.skipped.values():
        raise ToolkitError(
            f"No image in {data} has a caption: put a .txt file of the same name beside each, or "
            "list them in metadata.jsonl."
        )
    if dataset.unusable:
        raise ToolkitError(f"{data} holds no usable image; the first is {dataset.first_skipped()}.")
    raise ToolkitError(f"{data} holds no images; for prompts alone, name their file.")


def read_prompts(path: Path) -> list[str]:
    dataset = _prompts(_rows(path), path)
    if dataset.skipped:
        say(
            f"Skipped {len(dataset.skipped):,} of the rows; the first is {dataset.first_skipped()}."
        )
    return [example.text() for example in dataset.examples]


def _rows(path: Path) -> Iterator[Row]:
    if path.suffix.lower() not in ("", *PROMPT_SUFFIXES):
        raise ToolkitError(
            f"{path} is not a kind of file that is read; save prompts as .txt, .csv or .json, and "
            "put images in a folder."
        )
    return read_table(path, path.suffix.lower())


def _prompts(rows: Iterator[Row], where: object) -> Dataset:
    dataset = prompts_in(rows)
    if not dataset.examples:
        first = f"; the first row is {dataset.first_skipped()}" if dataset.skipped else ""
        raise ToolkitError(f"{where} holds no prompts{first}.")
    return dataset


def _read(name: str, reads_text: bool, seed: int) -> Dataset:
    path = Path(name)
    if name.startswith("pipe:") or "://" in name:
        raise ToolkitError("--data takes no commands or URLs: name local files, or a Hub data set.")
    if path.is_dir() or (path.is_file() and path.name.lower() in METADATA_FILES):
        listing = list_folder(path if path.is_dir() else path.parent)
        keep_splits(listing)
        return _read_listing(listing, reads_text, seed)
    if is_shard(name) or is_packed(name):
        return _read_named_shards(_expand(name), reads_text, seed)
    if path.exists():
        return _read_text_file(path, reads_text)
    if (named := HUB_DATA.fullmatch(name)) and path.suffix.lower() not in PROMPT_SUFFIXES:
        return _read_hub(list_hub(named), reads_text, seed)
    raise ToolkitError(f"There is no file or folder {name}.")


def _read_hub(listing: Listing, reads_text: bool, seed: int) -> Dataset:
    """One without images may hold prompts."""
    dataset = _read_listing(listing, reads_text, seed)
    tables = sorted(name for name in listing.files if name.lower().endswith(PROMPT_SUFFIXES))
    if dataset.examples or dataset.unusable or dataset.hint or not (reads_text and tables):
        return dataset
    return _prompt_files(listing, tables)


def _read_text_file(path: Path, reads_text: bool) -> Dataset:
    """Prompts or, if it names files, the captions of the images around it."""
    rows = _rows(path)
    first = list(itertools.islice(rows, 1))
    if not (first and first[0].file_name()):
        if not reads_text:
            raise ToolkitError(
                f"{path} holds no images, and an unconditional model reads no prompts."
            )
        return _prompts(itertools.chain(first, rows), path)
    path = path.absolute()
    folder = path.parent.parent if path.parent.name == "annotations" else path.parent  # COCO's
    listing, table = list_folder(folder), path.relative_to(folder).as_posix()
    listing.files[table] = path
    return pair_up(listing, reads_text, table)


def _read_named_shards(paths: list[Path], reads_text: bool, seed: int) -> Dataset:
    if len(paths) == 1 and is_packed(paths[0].name):
        return _read_unpacked(Listing({paths[0].name: paths[0]}), [paths[0].name], reads_text)
    listing = Listing({path.as_posix(): path for path in paths})
    try:
        return read_shards(listing.files, reads_text, seed)
    except TextTable:
        if len(paths) == 1:
            return _read_text_file(paths[0], reads_text)
        return _prompt_files(listing, list(listing.files))


def _read_listing(listing: Listing, reads_text: bool, seed: int) -> Dataset:
    """Loose images or, failing them, shards or, failing those, archives."""
    shards = sorted(filter(is_shard, listing.files))
    packed = sorted(filter(is_packed, listing.files))
    may_be_loose = not (shards or packed) or any(map(is_image, listing.files))
    loose = pair_up(listing, reads_text and may_be_loose)
    if loose.examples:
        return loose
    if not shards and len(packed) <= FEW_ARCHIVES:
        return _read_unpacked(listing, packed, reads_text) if packed else loose
    # img2dataset puts a table of URLs beside each tar.
    indices = {f"{name[:-4]}.parquet" for name in shards if name.endswith(".tar")}
    files = {name: listing.files[name] for name in shards or packed if name not in indices}
    try:
        dataset = read_shards(files, reads_text, seed)
    except TextTable:
        if loose.unusable:
            raise
        return _prompt_files(listing, shards)
    taken = set(map(str, files.values()))
    dataset.skipped |= {name: why for name, why in loose.skipped.items() if name not in taken}
    return dataset


def _read_unpacked(listing: Listing, archives: list[str], reads_text: bool) -> Dataset:
    inside = Listing({name: listing.files.pop(name) for name in archives})
    for name in archives:
        inside.unpack(name)
    keep_splits(inside)
    listing.files |= inside.files
    listing.skipped |= inside.skipped
    listing.left_out |= inside.left_out
    return pair_up(listing, reads_text)


def _prompt_files(listing: Listing, names: list[str]) -> Dataset:
    """Those of the commonest format, so that a stray notes.txt is not taken for prompts."""
    suffixes = [posixpath.splitext(name)[1].lower() for name in names]
    commonest, taken = max(PROMPT_SUFFIXES, key=suffixes.count), set()

    def rows() -> Iterator[Row]:
        count = 0
        for name in (name for name in names if name.lower().endswith(commonest)):
            if count < ENOUGH_PROMPTS:
                taken.add(name)
                for row in read_table(listing.files[name], commonest):
                    count += 1
                    yield row

    dataset = _prompts(rows(), listing.files[names[0]])
    listing.leave_out(listing.files.keys() - taken, "not among the files of prompts that were read")
    dataset.skipped |= listing.skipped
    return dataset


def _expand(pattern: str) -> list[Path]:
    """Expand braces, as WebDataset does, and wildcards. Every file of a range must exist."""
    if Path(pattern).exists():
        return [Path(pattern)]
    if math.prod(abs(int(b) - int(a)) + 1 for a, b in BRACE_RANGE.findall(pattern)) > MAX_SHARDS:
        raise ToolkitError(f"The ranges in {pattern} may come to at most {MAX_SHARDS:,} shards.")
    try:
        names = list(braceexpand(pattern, escape=False))
    except ValueError as error:
        raise ToolkitError(f"{pattern} has unbalanced braces.") from error
    files: list[Path] = []
    for name in names:
        found = [name] if Path(name).exists() else sorted(glob.glob(name))  # noqa: PTH207
        if not found:
            raise ToolkitError(f"There is no file {name}.")
        files += map(Path, found)
    return files
