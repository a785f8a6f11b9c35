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
CAPTION_COLUMNS = ("text", "caption", "prompt")


class Example(NamedTuple):
    """An image to encode or, with no image, a prompt for the teacher."""

    name: str
    image: Readable | None
    # Files are read only if the run reaches their image.
    caption: str | Readable
    details: Readable | None = None
    repeats: int = 1

    def text(self) -> str:
        if isinstance(self.caption, str):
            return self.caption
        return clean_caption(read_text(self.caption), str(self.caption))

    def original_size(self) -> tuple[int, int] | None:
        """Height and width before a data set's maker shrank the image, where it kept them."""
        try:
            details = json.loads(self.details.read_bytes()) if self.details else {}
            return int(details["original_height"]), int(details["original_width"])
        except ValueError, KeyError, TypeError, RecursionError:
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

    @property
    def has_images(self) -> bool:
        return self.examples[0].image is not None

    def shuffled(self, seed: int) -> Iterator[Example]:
        yield from (self.examples[i] for i in permutation(len(self.examples), seed, epoch=0))
        yield from self.rest() if self.rest else ()

    def digest(self) -> str:
        """Of the examples' names, which fix their order."""
        names = "\n".join(example.name for example in self.examples)
        return hashlib.sha256(names.encode(errors="replace")).hexdigest()


def clean_caption(text: str, where: str) -> str:
    if len(text) > MAX_CAPTION_LENGTH:
        raise ToolkitError(f"{where} is over the limit of {MAX_CAPTION_LENGTH:,} characters.")
    return composed(" ".join(text.split()))


def composed(text: str) -> str:
    """macOS spells accents as separate marks, in file names and sometimes in text."""
    return unicodedata.normalize("NFC", text)


def numbered_lines(file: Readable) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after the words that locate it."""
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(file)), start=1):
        if line.strip():
            yield f"{file}, line {number}", line
