"""What every kind of --data is turned into."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lcm_toolkit.diffusion.randomness import permutation
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import Readable, read_text

MAX_CAPTION_LENGTH = 10_000
SURROGATE = re.compile("[\ud800-\udfff]")


class Example(NamedTuple):
    """An image to encode or, with no image, a prompt for the teacher."""

    name: str
    image: Readable | None
    # Files are read only if the run reaches their image.
    caption: str | Readable
    details: Readable | None = None
    repeats: int = 1
    # kohya reads only the first line of a caption file.
    first_line_only: bool = False

    def text(self) -> str:
        if isinstance(self.caption, str):
            return self.caption
        text = read_text(self.caption)
        if self.first_line_only:
            text = re.split("[\r\n]", text.lstrip(), maxsplit=1)[0]
        return clean_caption(text, self.caption)

    def original_size(self) -> tuple[int, int] | None:
        """Height and width before a data set's maker shrank the image, where it kept them."""
        try:
            details = json.loads(self.details.read_bytes()) if self.details else {}
            return int(details["original_height"]), int(details["original_width"])
        except ValueError, KeyError, TypeError, RecursionError, OverflowError, OSError:
            return None

    def image_digest(self) -> str | None:
        return hashlib.sha256(self.image.read_bytes()).hexdigest() if self.image else None

    def digest(self, image_digest: str | None = None) -> bytes:
        """Of what it teaches, however its files are stored."""
        try:
            image = image_digest or self.image_digest()
            content = [image, self.text(), self.original_size(), self.repeats]
        except OSError, ToolkitError:  # skipped, or refused when the run reaches it
            content = []
        return hashlib.sha256(json.dumps(content).encode()).digest()


@dataclass
class Dataset:
    # Sorted by name. For a source too large to list, these are its first ones.
    examples: list[Example]
    skipped: dict[str, str] = field(default_factory=dict)
    # Reads the rest of such a source.
    rest: Callable[[], Iterable[Example]] | None = None
    # How many of the skipped files and rows are images.
    unusable: int = 0
    # The likely reason, should there be no example at all.
    hint: str = ""
    # It goes before every caption that is taken.
    prefix: str = ""
    # For validation and evaluation only.
    held_out: list[Example] = field(default_factory=list)

    @property
    def has_images(self) -> bool:
        return self.examples[0].image is not None

    def shuffled(self, seed: int) -> Iterator[Example]:
        yield from self.taken(permutation(len(self.examples), seed, epoch=0))
        yield from self._captioned(self.rest() if self.rest else ())

    def taken(self, indices: Iterable[int]) -> Iterator[Example]:
        """These examples with the prefix, less any whose caption file proves unreadable."""
        return self._captioned(self.examples[index] for index in indices)

    def _captioned(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            try:
                text = example.text()
            except ToolkitError as error:
                self.skip(example.image, error)
            else:
                prefixed = f"{self.prefix} {text}".strip() if self.prefix else text
                yield example._replace(caption=prefixed)

    def skip(self, what: object, error: ToolkitError) -> None:
        self.skipped[str(what)] = str(error).removeprefix(f"{what} ").removesuffix(".")

    def first_skipped(self) -> str:
        return "{} ({})".format(*min(self.skipped.items()))

    def digest(self) -> str:
        """Of the examples' names, which fix their order."""
        names = "\n".join(example.name for example in self.examples)
        return hashlib.sha256(names.encode(errors="replace")).hexdigest()


def clean_caption(text: str, where: object) -> str:
    if len(text) > MAX_CAPTION_LENGTH:
        raise ToolkitError(f"{where} is over the limit of {MAX_CAPTION_LENGTH:,} characters.")
    if half := SURROGATE.search(text):
        if "\udc80" <= half[0] <= "\udcff":  # a byte that `surrogateescape` could not decode
            raise ToolkitError(f"{where} is not UTF-8 text; save it as UTF-8.")
        raise ToolkitError(f"{where} holds half of a character, {half[0]!a}.")
    return composed(" ".join(text.split()))


def composed(text: str) -> str:
    """macOS spells accents as separate marks, in file names and sometimes in text."""
    return unicodedata.normalize("NFC", text)
