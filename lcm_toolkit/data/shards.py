"""Tar, parquet and Arrow shards, opened one at a time as a run needs them."""

import glob
import itertools
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

lazy from datasets import IterableDataset
lazy from pyarrow import ArrowException

from lcm_toolkit.data.captions import pair_up
from lcm_toolkit.data.examples import Dataset, Example
from lcm_toolkit.data.listing import list_archive
from lcm_toolkit.data.splits import keep_splits
from lcm_toolkit.data.tables import CAPTION_COLUMNS, SIDE_IMAGE, Row, column_name
from lcm_toolkit.diffusion.randomness import permutation
from lcm_toolkit.errors import ToolkitError, first_line

# A source that ends within this many images is listed whole, and so equals a folder of them.
LOOK_AHEAD = 1000
ROWS_PER_READ = 64


class TextTable(ToolkitError):
    """A parquet file that holds prompts or captions, and no images."""


@dataclass(frozen=True, slots=True)
class TableCell:
    where: str
    content: bytes

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.where


def read_shards(shards: dict[str, Any], reads_text: bool, seed: int) -> Dataset:
    """`shards` are path-like files by name."""
    dataset, names = Dataset([]), list(shards)

    def stream(notes: Dataset) -> Iterator[Example]:
        for name in map(names.__getitem__, permutation(len(names), seed, epoch=0)):
            is_table = name.lower().endswith((".parquet", ".arrow"))
            read = _read_table if is_table else _read_archive
            yield from read(shards[name], name, reads_text, notes)

    first_reading = stream(dataset)
    dataset.examples = sorted(itertools.islice(first_reading, LOOK_AHEAD), key=lambda x: x.name)
    if len(dataset.examples) == LOOK_AHEAD:
        again = (stream(Dataset([], dataset.skipped)) for _ in itertools.count())
        later = (itertools.islice(examples, LOOK_AHEAD, None) for examples in again)
        dataset.rest = itertools.chain([first_reading], later).__next__
    return dataset


def _read_archive(file: Any, name: str, reads_text: bool, notes: Dataset) -> Iterator[Example]:
    """Like a folder. `datasets` needs a sample's files to be adjacent, and all samples alike."""
    listing = list_archive(file, name)
    keep_splits(listing)
    found = pair_up(listing, reads_text)
    notes.skipped |= found.skipped
    notes.unusable += found.unusable
    notes.hint = notes.hint or found.hint
    yield from found.examples


def _read_table(file: Any, name: str, reads_text: bool, notes: Dataset) -> Iterator[Example]:
    path, kind = os.fspath(file), name.rpartition(".")[2].lower()
    try:
        if kind == "arrow":
            table = IterableDataset.from_file(path)
        else:
            pattern = glob.escape(os.path.abspath(path))  # noqa: PTH100
            table = IterableDataset.from_parquet(pattern, batch_size=ROWS_PER_READ)
        image, captions = _columns(table.features.arrow_schema, file, reads_text, kind)
        batches = table.select_columns([image, *captions]).with_format("arrow").iter(ROWS_PER_READ)
        for number, cells in enumerate((*batch.to_pylist() for batch in batches), start=1):
            row = Row(f"{file}, row {number}", {column_name(x): cells[x] for x in captions})
            stored = cells[image] if isinstance(cells[image], dict) else {"bytes": cells[image]}
            try:
                if not stored.get("bytes"):
                    raise ToolkitError(f"{row.where} has no image.")
                caption = row.caption() if reads_text else ""
            except ToolkitError as error:
                notes.skip(row.where, error)
                notes.unusable += 1
                continue
            own_name = stored.get("path") or f"{posixpath.basename(name)}/{number:012d}"
            yield Example(own_name, TableCell(row.where, stored["bytes"]), caption)
    except (ArrowException, ValueError, OSError) as error:
        raise ToolkitError(f"{file} is not valid {kind}: {first_line(error)}.") from error


def _columns(schema: Any, file: Any, reads_text: bool, kind: str) -> tuple[str, list[str]]:
    """That of the images, and those that may hold their captions."""
    types = {column.name: str(column.type) for column in schema}
    images = [name for name, its in types.items() if "binary" in its and "list" not in its]
    captions = [name for name in types if column_name(name) in CAPTION_COLUMNS]
    if images and (captions or not reads_text):
        image = min(images, key=lambda x: (x.lower() != "image", bool(SIDE_IMAGE.search(x))))
        return image, captions if reads_text else []
    has = f"{file} has the columns {', '.join(types)}, but needs"
    if images:
        raise ToolkitError(f'{has} one named "text", "caption" or "prompt".')
    is_text = reads_text and captions and kind == "parquet" and "url" not in " ".join(types).lower()
    raise (TextTable if is_text else ToolkitError)(f"{has} image bytes; URLs are not fetched.")
