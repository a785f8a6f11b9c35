"""Pairing images with captions, among the files of a folder or an archive."""

from functools import cached_property
from itertools import chain

from lcm_toolkit.data.caption_tables import CaptionTables, Listed, normalised
from lcm_toolkit.data.examples import Dataset, Example
from lcm_toolkit.data.kohya import concept_of
from lcm_toolkit.data.listing import (
    IMAGE_SUFFIXES,
    METADATA_FILES,
    Listing,
    is_image,
    is_packed,
    is_shard,
)
from lcm_toolkit.data.tables import TABLE_SUFFIXES, read_table
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import Readable

UNREAD_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".jp2", ".psd", ".tga", ".exr", ".svg", ".ppm", ".pgm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
CAPTION_SUFFIXES = (".txt", ".caption", ".text")
NO_CAPTION = "no caption"


def pair_up(listing: Listing, reads_text: bool, table: str | None = None) -> Dataset:
    """Each file is used, or named with its reason. With a `table`, only its images are."""
    return _Pairing(listing).pair(reads_text, table)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


class _Pairing:
    def __init__(self, listing: Listing) -> None:
        self.listing, self.dataset = listing, Dataset([], dict(listing.skipped))
        self.images: dict[str, Readable] = {}
        self.others: dict[str, Readable] = {}
        for name, file in listing.files.items():
            kind = self.images if is_image(name) else self.others
            if twin := kind.get(name := normalised(name)):
                self.dataset.skipped[str(twin)] = f"the same name as {file}"
            kind[name] = file
        self.used: set[Readable] = set()
        self.tables = CaptionTables(self.images, listing, self.dataset)

    def pair(self, reads_text: bool, table: str | None) -> Dataset:
        listed = self._read_tables(table) if reads_text or table else {}
        root = self.listing.folder.absolute().name if self.listing.folder else ""
        for name in sorted(self.images):
            image, folder = self.images[name], name.rpartition("/")[0].rpartition("/")[2]
            concept = concept_of(folder or root)
            sidecar, details = self._sidecar(name), self.others.get(f"{_stem(name)}.json")
            own = self.others[sidecar] if sidecar else None
            caption = listed.get(name, own or (concept and concept.caption)) if reads_text else ""
            if caption is None and details:
                caption = _caption_in(details)
            self.used.update(filter(None, [details, None if name in listed else own]))
            if table and name not in listed:
                self.dataset.skipped[str(image)] = f"not listed in {table}"
            elif isinstance(caption, ToolkitError):
                self.dataset.skip(image, caption)
            elif caption is None:
                self.dataset.skipped[str(image)] = NO_CAPTION
            else:
                repeats = concept.repeats if concept and folder else 1
                is_kohyas = bool(concept) or sidecar.endswith(".caption")
                example = Example(name, image, caption, details, repeats, is_kohyas)
                self.dataset.examples.append(example)
        unread = sum(name.endswith(UNREAD_IMAGE_SUFFIXES) for name in self.others)
        self.dataset.unusable = len(self.images) - len(self.dataset.examples) + unread
        for name, file in self.others.items():
            if file not in self.used:
                self.dataset.skipped.setdefault(str(file), self._why_unused(name))
        return self.dataset

    def _sidecar(self, image: str) -> str:
        for base in (_stem(image), image):
            for suffix in CAPTION_SUFFIXES:
                if base + suffix in self.others:
                    return base + suffix
        return ""

    @cached_property
    def _stems(self) -> set[str]:
        unread = (name for name in self.others if name.endswith(UNREAD_IMAGE_SUFFIXES))
        return {base for name in chain(self.images, unread) for base in (name, _stem(name))}

    def _why_unused(self, name: str) -> str:
        if name.endswith(UNREAD_IMAGE_SUFFIXES):
            return f"{name.rpartition('.')[2].upper()} is not read; convert it to PNG or JPEG"
        if is_shard(name) or is_packed(name):
            return "a shard or archive among other images; name it with --data"
        if name.endswith(CAPTION_SUFFIXES):
            is_second = any(_stem(name) + suffix in self.images for suffix in ("", *IMAGE_SUFFIXES))
            return (
                "its image has another caption" if is_second else "a caption with no image to read"
            )
        return "a table that was not needed" if _is_table(name) else "not an image or a caption"

    def _read_tables(self, only: str | None) -> dict[str, Listed]:
        """Tables of other names than metadata.* are tried only for images without a caption."""
        listed: dict[str, Listed] = {}
        for name in [normalised(only)] if only else sorted(filter(_is_metadata, self.others)):
            listed = self._read_table(name) | listed
        strays = [] if only else [x for x in self.others if _is_table(x) and not _is_metadata(x)]
        if strays and (
            bare := {x for x in self.images if x not in listed and not self._sidecar(x)}
        ):
            for name in sorted(name for name in strays if _stem(name) not in self._stems):
                try:
                    listed |= {k: v for k, v in self._read_table(name).items() if k in bare}
                except ToolkitError as error:
                    self.dataset.skip(self.others[name], error)
                    self.dataset.hint = self.dataset.hint or str(error)
                bare -= listed.keys()
        return listed

    def _read_table(self, name: str) -> dict[str, Listed]:
        captions = self.tables.read(name, self.others[name])
        self.used.add(self.others[name])
        return captions


def _is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA_FILES


def _is_table(name: str) -> bool:
    return name.endswith(TABLE_SUFFIXES) or name.lower().endswith(("captions.txt", "metadata.txt"))


def _caption_in(details: Readable) -> Listed | None:
    """Some WebDatasets keep it in each image's JSON file."""
    try:
        return next((row.caption() for row in read_table(details, ".jsonl")), None)
    except ToolkitError as error:
        return error
