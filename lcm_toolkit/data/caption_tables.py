"""Matching the rows of a caption table to images, however the table spells their names."""

import posixpath
from collections.abc import Iterator

from lcm_toolkit.data.examples import Dataset, composed
from lcm_toolkit.data.listing import Listing, is_image
from lcm_toolkit.data.tables import Row, read_table
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import Readable

# A table's caption for an image, or what is wrong with it.
type Listed = str | ToolkitError


def normalised(name: str) -> str:
    """With composed accents, and its suffix in lower case."""
    if name.isascii() and name.islower():
        return name
    stem, suffix = posixpath.splitext(composed(name))
    return stem + suffix.lower()


class CaptionTables:
    def __init__(self, images: dict[str, Readable], listing: Listing, notes: Dataset) -> None:
        """`images` gains any that a table finds outside the folder, and `notes` the other rows."""
        self.images, self.listing, self.notes = images, listing, notes
        self._indices: dict[str, dict[str, list[str]]] = {}

    def read(self, name: str, file: Readable) -> dict[str, Listed]:
        """By the name of the image."""
        inside, inexact = posixpath.dirname(name), []
        captions: dict[str, Listed] = {}
        for row in read_table(file, posixpath.splitext(name)[1]):
            written = row.file_name().replace("\\", "/")
            path = posixpath.normpath(posixpath.join(inside, written))
            if (image := normalised(path)) in self.images:
                _enter(captions, image, row)
            elif path not in self.listing.left_out:
                inexact.append((row, written, path))
        if not (captions or inexact or self.listing.left_out):
            self.notes.skipped[str(file)] = "no rows"
            self.notes.hint = f"{file} has no rows."
        if inexact and not (captions or any(written for _, written, _ in inexact)):
            raise ToolkitError(f'{file} needs a column named "file_name" that is filled in.')

        exact, unmatched = set(captions), {}
        for row, written, path in inexact:
            found = (self._moved(written, inside) or self._outside(path)) if written else []
            if len(found := [image for image in found if image not in exact]) == 1:
                _enter(captions, found[0], row)
            else:
                trouble = f"could be {' or '.join(found[:2])}" if found else "is missing"
                unmatched[row.where] = f"{written or 'the file name'} {trouble}"
        if unmatched and not captions:
            reason = "in {}, {}".format(*next(iter(unmatched.items())))
            unmatched = {str(file): f"it matches no image; {reason}"}
            self.notes.hint = f"{file} names image files, but matches none: {reason}."
        self.notes.skipped |= unmatched
        return captions

    def _moved(self, written: str, inside: str) -> list[str]:
        """The images whose names end in `written`, or else the one whose name ends it."""
        index = self._index(inside) or self._index("")
        whole, *shorter = _tails(composed(posixpath.normpath(written)))
        keys = (whole, *(f"/{tail}" for tail in shorter))
        return next(filter(None, map(index.get, keys)), [])

    def _outside(self, path: str) -> list[str]:
        if not (self.listing.folder and is_image(path)):
            return []
        folder = self.listing.folder.resolve()
        if not (folder / path).is_file() or (folder / path).resolve().is_relative_to(folder):
            return []
        self.images[path] = folder / path
        return [path]

    def _index(self, inside: str) -> dict[str, list[str]]:
        """The images under a folder, by each end of their names and by `/` and the whole of it."""
        if inside not in self._indices:
            index = self._indices[inside] = {}
            prefix = f"{inside}/" if inside else ""
            for name in sorted(name for name in self.images if name.startswith(prefix)):
                for form in (name, posixpath.splitext(name)[0]):
                    for key in (*_tails(form), f"/{next(_tails(form.removeprefix(prefix)))}"):
                        index.setdefault(key, []).append(name)
        return self._indices[inside]


def _enter(captions: dict[str, Listed], image: str, row: Row) -> None:
    try:
        caption = row.caption()
    except ToolkitError as error:
        captions.setdefault(image, error.with_traceback(None))
        return
    if isinstance(earlier := captions.get(image), str) and earlier != caption:
        raise ToolkitError(f"{row.where} gives {image} a second caption; keep one.")
    captions[image] = caption


def _tails(name: str) -> Iterator[str]:
    """`a/b/c`, `b/c` and `c`, in lower case and with plain spaces."""
    parts = " ".join(name.casefold().split()).split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))
