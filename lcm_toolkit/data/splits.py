"""Telling a data set's training files from its test and validation files, by their names."""

import re
from collections.abc import Collection

from lcm_toolkit.data.listing import PACKED_SUFFIXES, SHARD_SUFFIXES, Listing

TRAIN = "train"
# The words that `datasets` knows. Its own rule would drop `cars.parquet` for `steam-train.parquet`.
SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
WORD = f"({'|'.join(SPLITS)})"
# An image is marked only by a whole folder name: `test_tube/` and `train_1.png` are subjects.
IN_FOLDER = re.compile(rf"(?:^|/){WORD}(?:[_ -]?(?:\d+|set|data|images))?/", re.IGNORECASE)
IN_PATH = re.compile(rf"(?:^|[/_. -]){WORD}[/_. \d-]", re.IGNORECASE)
MARKED_BY_PATH = (*SHARD_SUFFIXES, *PACKED_SUFFIXES, ".csv", ".tsv", ".jsonl")
# As `push_to_hub` names shards, for a split of any name.
PUSHED = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")


def split_of(name: str) -> str | None:
    if name.lower().endswith(MARKED_BY_PATH):
        found = PUSHED.match(name) or IN_PATH.search(name)
    else:
        found = IN_FOLDER.search(name, endpos=name.rfind("/") + 1)
    return SPLITS.get(found[1].lower(), found[1]) if found else None


def keep_splits(listing: Listing, wanted: Collection[str] = (TRAIN,)) -> None:
    """Where some files are marked as wanted, leave out those marked otherwise."""
    marked: dict[str, list[str]] = {}
    for name in listing.files:
        if split := split_of(name):
            marked.setdefault(split, []).append(name)
    if marked.keys() & wanted:
        for split in marked.keys() - wanted:
            listing.leave_out(marked[split], f"in the {split} split")
