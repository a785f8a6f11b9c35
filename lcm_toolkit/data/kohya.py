"""kohya's folder names: `10_dog` repeats its images ten times, and captions them `dog`."""

import re
from functools import lru_cache
from typing import NamedTuple

# A leading zero or a fourth digit is a serial number or a year.
FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")
# The DCF standard's three digits and five characters, such as 100_PANA.
CAMERA = re.compile(r"\d{3}_[0-9A-Z_]{4}")
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"\d+_(?:[\d\W_]+$|\d\d?[\W_]\d{{2,4}}(?![a-z])|{MONTH}[\W_]*(?:19|20)\d\d)", re.IGNORECASE
)


class Concept(NamedTuple):
    repeats: int
    caption: str


@lru_cache(1)
def concept_of(folder: str) -> Concept | None:
    found = FOLDER.fullmatch(folder)
    if not found or CAMERA.fullmatch(folder) or DATE.match(folder):
        return None
    return Concept(int(found[1]), found[2])
