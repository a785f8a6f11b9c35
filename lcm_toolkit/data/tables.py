"""Rows of captions or prompts, from CSV, TSV, JSON, JSON Lines, parquet or plain lines."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

lazy from pyarrow import ArrowException, parquet

from lcm_toolkit.data.examples import clean_caption
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import Readable, read_bytes, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
# Each in order of preference.
CAPTION_COLUMNS = ("text", "caption", "prompt", "captions", "prompts")
PROMPT_COLUMNS = ("prompt", "prompts", "text", "caption", "captions")
FILE_COLUMNS = ("file_name", "filename", "image_file_name", "image", "image_path", "file", "path")
# Columns that hold a ControlNet's or an inpainter's input.
SIDE_IMAGE = re.compile("cond|control|mask")
HEADER_WORDS = {*CAPTION_COLUMNS, *FILE_COLUMNS, "", "id", "index", "category", "seed"}
MAX_TITLE_LINES = 20
# The delimiter of a table with one column, whose cells may hold any of the usual ones.
NO_DELIMITER = "\x1f"
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"')
# The byte-order marks of files that were joined, and the fences of a list copied from a chat.
DEBRIS = re.compile(r"\ufeff|^```\w* *$", re.MULTILINE)
NOT_SPACE = re.compile(r"\S")


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]
    # A line of a text file that has no header.
    is_line: bool = False

    def caption(self, columns: Sequence[str] = CAPTION_COLUMNS) -> str:
        """From the first of `columns` that is filled in. Of a list, it is the first."""
        cells = (self.cells.get(name) for name in columns)
        firsts = (cell[0] if isinstance(cell, list) and cell else cell for cell in cells)
        if not (texts := [text for text in firsts if isinstance(text, str)]):
            raise ToolkitError(f"{self.where} has no text.")
        return clean_caption(next(filter(str.strip, texts), ""), self.where)

    def file_name(self) -> str:
        others = (x for x in self.cells if x.endswith("file_name") and not SIDE_IMAGE.search(x))
        cells = map(self.cells.get, itertools.chain(FILE_COLUMNS, others))
        return next(filter(None, (str(x).strip() for x in cells if isinstance(x, str | int))), "")


@lru_cache(1024)
def column_name(heading: str) -> str:
    return "_".join(heading.lower().replace("-", " ").split())


def read_table(file: Readable, suffix: str) -> Iterator[Row]:
    """A fault of structure is an error. A fault in one cell shows when its caption is asked for."""
    columns: dict[str, Any] = {}
    for row in _rows(file, suffix):
        columns |= row.cells
        yield row
    if columns and columns.keys().isdisjoint(CAPTION_COLUMNS):
        raise _no_caption_column(file)


def _no_caption_column(file: Readable) -> ToolkitError:
    return ToolkitError(f'{file} needs a column named "text", "caption" or "prompt".')


def _rows(file: Readable, suffix: str) -> Iterator[Row]:
    if suffix == ".parquet":
        return _parquet_rows(file)
    text = DEBRIS.sub("", re.sub(r"\r\n?", "\n", read_text(file, "surrogateescape")))
    if suffix in JSON_SUFFIXES or JSON_START.match(text):
        return _json_rows(text, file)
    lines, is_table = text.split("\n"), suffix in TABLE_SUFFIXES
    if header := _find_header(lines, is_table):
        return _delimited_rows(lines, *header, file)
    filled = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    if filled and (is_table or (len(filled) > 1 and all("\t" in line for line in filled))):
        raise _no_caption_column(file)
    numbered = enumerate(lines, start=1)
    return (Row(f"{file}, line {n}", {"text": x}, True) for n, x in numbered if x.strip())


def _find_header(lines: list[str], is_table: bool) -> tuple[int, str] | None:
    """Its index and delimiter. Titles may stand above it, and tags may look like it."""
    filled = ((i, x) for i, x in enumerate(lines) if x.strip() and not x.startswith("# "))
    fallback = None
    for position, (index, line) in enumerate(itertools.islice(filled, MAX_TITLE_LINES)):
        delimiter = max(NO_DELIMITER + "\t,;|", key=line.count)
        names = {column_name(cell.strip().strip('"')) for cell in line.split(delimiter)}
        could_be_tags = position and not is_table and f"{delimiter} " in line
        if names.isdisjoint(CAPTION_COLUMNS) or could_be_tags:
            continue
        is_sure = delimiter == "\t" or names & {"prompt", "file_name"} or names <= HEADER_WORDS
        if is_sure and len(names - {""}) > 1:
            return index, delimiter
        if not fallback and (is_table or (is_sure and not position)):
            fallback = index, delimiter
    return fallback


def _delimited_rows(lines: list[str], start: int, delimiter: str, file: Readable) -> Iterator[Row]:
    source = (f"{line}\n" for line in itertools.islice(lines, start, None))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    index = start
    try:
        header = next(reader)
        names, index = list(map(column_name, header)), start + reader.line_num
        while not names[-1]:
            names.pop()
        if twice := [x for x in (*CAPTION_COLUMNS, *FILE_COLUMNS) if names.count(x) > 1]:
            raise ToolkitError(f'{file} has two columns named "{twice[0]}"; keep one.')
        is_tight = delimiter == "," and ", " not in lines[start]
        for cells in reader:
            line, where = lines[index], f"{file}, line {index + 1}"
            index = start + reader.line_num
            if cells == header or not "".join(cells).strip() or line.startswith("# "):
                continue
            if "".join(cells[len(names) :]).strip() or (is_tight and _spills(names, cells, line)):
                raise ToolkitError(f"{where} has more columns than the header; quote its text.")
            yield Row(where, dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        raise ToolkitError(
            f"{file}, line {index + 1} is not valid CSV ({error}); put a cell that holds quotes in "
            "quotes, and double its own."
        ) from error


def _spills(names: list[str], cells: list[str], line: str) -> bool:
    """Whether an unquoted caption runs on after a comma and a space, into the next column."""
    return any(
        name in CAPTION_COLUMNS and cell and after and f",{cell}, {after}" in f",{line}"
        for name, cell, after in zip(names, cells, cells[1:], strict=False)
    )


def _json_rows(text: str, file: Readable) -> Iterator[Row]:
    values = _json_values(text, file)
    head = list(itertools.islice(values, 2))
    if len(head) == 1:
        return _numbered(_records(head[0][1], file), f"{file}, entry")
    return (_as_row(f"{file}, line {n}", value) for n, value in itertools.chain(head, values))


def _json_values(text: str, file: Readable) -> Iterator[tuple[int, Any]]:
    """The one value of a document, or the many of JSON Lines, each with its line."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError as error:
            raise ToolkitError(f"{file}, line {line} is nested too deeply to read.") from error
        except ValueError as error:
            raise ToolkitError(
                f"{file}, line {line} is not valid JSON: {first_line(error)}."
            ) from error
        yield line, value


def _records(document: Any, file: Readable) -> Iterable[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if {"images", "annotations"} <= document.keys():
        return _coco_records(document, file)
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) == 1 and any(isinstance(value, dict) for value in lists[0]):
        return lists[0]
    row = _as_row("", document)
    if row.file_name() or any(isinstance(row.cells.get(name), str) for name in CAPTION_COLUMNS):
        return [document]
    if row.cells.keys().isdisjoint(CAPTION_COLUMNS):  # by file name, as kohya's metadata is
        return (
            {"file_name": name} | (value if isinstance(value, dict) else {"text": value})
            for name, value in document.items()
        )
    # By column, as pandas writes it. `{"prompts": [...]}` is one such.
    by_index: dict[Any, dict[str, Any]] = {}
    for name, column in document.items():
        if isinstance(column, dict | list):
            for index, cell in column.items() if isinstance(column, dict) else enumerate(column):
                by_index.setdefault(index, {})[name] = cell
    return by_index.values()


def _coco_records(document: dict[str, Any], file: Readable) -> list[dict[str, Any]]:
    """Each image with its first caption."""
    try:
        captions = {x["image_id"]: x["caption"] for x in reversed(document["annotations"])}
        return [
            {"file_name": x["file_name"], "text": captions.get(x["id"])} for x in document["images"]
        ]
    except (KeyError, TypeError) as error:
        raise ToolkitError(f"{file} holds COCO annotations, but not captions.") from error


def _parquet_rows(file: Readable) -> Iterator[Row]:
    try:
        records = parquet.read_table(io.BytesIO(read_bytes(file))).to_pylist()
    except ArrowException as error:
        raise ToolkitError(f"{file} is not valid parquet: {first_line(error)}.") from error
    return _numbered(records, f"{file}, row")


def _numbered(records: Iterable[Any], where: str) -> Iterator[Row]:
    return (_as_row(f"{where} {n}", record) for n, record in enumerate(records, start=1))


def _as_row(where: str, record: Any) -> Row:
    cells = record if isinstance(record, dict) else {"text": record}
    return Row(where, {column_name(name): cell for name, cell in cells.items()})
