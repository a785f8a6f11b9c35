"""Pairing images with captions, among the files of a folder or a tar."""

import csv
import io
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

lazy from pyarrow import ArrowException, parquet

from lcm_toolkit.data.examples import (
    CAPTION_COLUMNS,
    Dataset,
    Example,
    clean_caption,
    composed,
    numbered_lines,
)
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import Readable, parse_json, read_text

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
CAPTION_SUFFIXES = (".txt", ".caption", ".text")
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
# kohya's `10_dog`. A leading zero or a fourth digit is a serial number or a year.
KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")


def is_system_file(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in name.split("/"))


def pair_up(files: Mapping[str, Readable], reads_text: bool) -> Dataset:
    """`files` are by relative name, with forward slashes."""
    by_parts = {_split(composed(name)): file for name, file in files.items()}
    images = sorted(
        (stem + suffix, stem, file)
        for (stem, suffix), file in by_parts.items()
        if suffix in IMAGE_SUFFIXES
    )
    listed: dict[str, tuple[str, str]] = {}
    for (stem, suffix), file in by_parts.items():
        if reads_text and posixpath.basename(stem).lower() + suffix in METADATA_FILES:
            listed |= _read_metadata(file, suffix, posixpath.dirname(stem))

    dataset = Dataset([])
    for name, stem, image in images:
        kohya = KOHYA_FOLDER.fullmatch(posixpath.basename(posixpath.dirname(name)))
        sidecars = (by_parts.get((x, suffix)) for x in (stem, name) for suffix in CAPTION_SUFFIXES)
        caption: str | Readable | None = (
            "" if not reads_text else next(filter(None, sidecars), kohya and kohya[2])
        )
        if name in listed:
            caption = listed.pop(name)[0]
        if caption is None:
            dataset.skipped[str(image)] = "no caption"
        else:
            details, repeats = by_parts.get((stem, ".json")), int(kohya[1]) if kohya else 1
            dataset.examples.append(Example(name, image, caption, details, repeats))
    dataset.skipped |= {
        name: f"missing, yet listed in {where}" for name, (_, where) in listed.items()
    }
    return dataset


def _split(name: str) -> tuple[str, str]:
    stem, suffix = posixpath.splitext(name)
    return stem, suffix.lower()


def _read_metadata(file: Readable, suffix: str, inside: str) -> dict[str, tuple[str, str]]:
    """Each image's caption, and where it was given."""
    reader = {".jsonl": _jsonl_rows, ".csv": _csv_rows, ".parquet": _parquet_rows}[suffix]
    captions: dict[str, tuple[str, str]] = {}
    for where, row in reader(file):
        row = {str(key).strip().lower(): row[key] for key in row} if isinstance(row, dict) else {}
        name = next((row[key] for key in row if key.endswith("file_name")), None)
        caption = next((row[column] for column in CAPTION_COLUMNS if column in row), None)
        if not isinstance(name, str) or not isinstance(caption, str):
            raise ToolkitError(f'{where} needs a "file_name" and a "text", both strings.')
        name = posixpath.normpath(posixpath.join(inside, name.strip().replace("\\", "/")))
        name, caption = "".join(_split(composed(name))), clean_caption(caption, where)
        if captions.setdefault(name, (caption, where))[0] != caption:
            raise ToolkitError(f"{where} gives {name} a second caption; keep one.")
    return captions


def _jsonl_rows(file: Readable) -> Iterator[tuple[str, Any]]:
    for where, line in numbered_lines(file):
        yield where, parse_json(line, where)


def _csv_rows(file: Readable) -> Iterator[tuple[str, Any]]:
    text = read_text(file)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)  # spreadsheets vary
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = next(rows, [])
        if not any(column.strip().lower().endswith("file_name") for column in header):
            raise ToolkitError(
                f'The first row of {file} must name the columns "file_name" and "text".'
            )
        for row in rows:
            where = f"{file}, line {reader.line_num}"
            if "".join(row[len(header) :]).strip():
                raise ToolkitError(
                    f"{where} has more columns than the first row; quote its caption."
                )
            yield where, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise ToolkitError(f"{file}, line {reader.line_num} is not valid CSV: {error}.") from error


def _parquet_rows(file: Readable) -> Iterator[tuple[str, Any]]:
    try:
        rows = parquet.read_table(io.BytesIO(file.read_bytes())).to_pylist()
    except ArrowException as error:
        raise ToolkitError(f"{file} is not valid parquet: {first_line(error)}.") from error
    return ((f"{file}, row {number}", row) for number, row in enumerate(rows, start=1))
