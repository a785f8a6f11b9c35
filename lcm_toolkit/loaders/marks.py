"""Finding a local model again, by its content, after it or the run that used it has moved."""

import hashlib
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict

SAMPLES, SAMPLE_BYTES = 64, 2**14


class Mark(TypedDict):
    """Names no path, so it can travel in an export."""

    name: str
    # For each file, by its path inside the model: its size, and a digest of samples from all over.
    files: dict[str, str]


def mark_of(place: Path, files: Sequence[Path]) -> Mark:
    return Mark(
        name=place.name, files={x.relative_to(place).as_posix(): _sampled(x) for x in files}
    )


def _sampled(file: Path) -> str:
    size, total = file.stat().st_size, hashlib.sha256()
    with file.open("rb") as stream:
        for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            stream.seek(offset)
            total.update(stream.read(SAMPLE_BYTES))
    return f"{size}-{total.hexdigest()[:32]}"


def _matches(place: Path, mark: Mark) -> bool:
    try:
        return all(
            sample.startswith(f"{(place / name).stat().st_size}-")
            and _sampled(place / name) == sample
            for name, sample in mark["files"].items()
        )
    except OSError:
        return False


def find(mark: Mark, places: Sequence[Path], student: Path) -> str | None:
    """Look at the likely places, then in and beside a student's folder, then next to all those."""
    hints = [*places, student / mark["name"], student.parent / mark["name"]]
    folders = dict.fromkeys(hint.parent for hint in hints)
    candidates = chain(hints, (*sorted(folder.glob("[!.]*")) for folder in folders))
    return next((str(place) for place in candidates if _matches(place, mark)), None)


def likely_places(recorded: Any, then: str, now: Path) -> list[Path]:
    """Where local inputs were, and where they are if they moved with a run from `then` to `now`."""
    names = recorded if isinstance(recorded, list) else [recorded]
    places = [Path(name) for name in names if name and Path(name).is_absolute()]
    near = (x for x in places if x.anchor == Path(then).anchor)
    moved = (now / x.relative_to(then, walk_up=True) for x in near)
    return [*places, *(Path(os.path.normpath(x)) for x in moved)]


def relocated(recorded: Any, then: str, now: Path, mark: Any = None) -> Any:
    """A recorded location, or list of them, as it is today. One that cannot be found stays."""
    if isinstance(recorded, list):
        marks = mark or [None] * len(recorded)
        return [relocated(one, then, now, its) for one, its in zip(recorded, marks, strict=True)]
    if not (places := likely_places(recorded, then, now)):
        return recorded
    found = isinstance(mark, dict) and find(mark, places, now)  # type: ignore[arg-type]
    return found or next((str(place) for place in places if place.exists()), recorded)
