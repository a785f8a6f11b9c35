"""Encoding or drawing as many samples as the run will use, shared among its processes."""

import itertools
import math
from collections.abc import Callable, Iterator

from lcm_toolkit.console import gibibytes, plural, progress, say
from lcm_toolkit.data.encoding import (
    Encoded,
    Encoder,
    chunk_size,
)
from lcm_toolkit.data.examples import Dataset, Example
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.runtime.team import Team
from lcm_toolkit.settings import TrainSettings

# Drawing a picture costs several training samples, so each is trained on this often.
DRAWN_REUSE = 8
# The most of --max-minutes that may go to encoding or drawing.
TIME_SHARE = 0.25
LISTED_SKIPS = 10


def samples_wanted(settings: TrainSettings, dataset: Dataset, samples_used: int) -> int:
    if not dataset.has_images:
        return min(samples_used, settings.max_samples or math.ceil(samples_used / DRAWN_REUSE))
    available = samples_used if dataset.rest else len(dataset.examples)
    return min(samples_used, available, settings.max_samples or samples_used)


def in_order(dataset: Dataset, seed: int) -> Iterator[Example]:
    """As a run takes them. Prompts come round again, with new seeds."""
    examples = dataset.shuffled(seed)
    return examples if dataset.has_images else itertools.cycle(examples)


def prepare(
    settings: TrainSettings,
    dataset: Dataset,
    encoder: Encoder,
    team: Team,
    wanted: int,
    at_least: int,
    out_of_time: Callable[[], bool],
) -> Encoded:
    """Running out of time ends it early, but never below `at_least` samples."""
    examples = in_order(dataset, settings.seed)
    size = chunk_size(settings.resolution, reading=dataset.has_images)

    def encode(chunk: list[Example], first: int) -> Encoded:
        if dataset.has_images:
            return encoder.encode_images(chunk)
        numbers = range(first, first + len(chunk))
        return encoder.draw_images([example.text() for example in chunk], numbers, settings)

    total, position, late = Encoded(), 0, False
    with progress("Encoding" if dataset.has_images else "Drawing", wanted, unit="image") as bar:
        while not (late and len(total.samples) >= at_least):
            count = min(size * team.size, wanted - len(total.samples))
            if not (taken := list(itertools.islice(examples, count))):
                break
            start = team.rank * size
            mine = encode(chunk := taken[start : start + size], position + start)
            mine.digests = [example.digest() for example in chunk]
            for part, part_late in team.gather((mine, out_of_time())):
                total.samples += part.samples
                total.digests += part.digests
                total.repeats += part.repeats
                total.skipped |= part.skipped
                total.cut_captions += part.cut_captions
                late |= part_late
            bar.update(len(total.samples) - bar.n)
            position += len(taken)
        bar.total = bar.n
    total.skipped |= dataset.skipped
    _summarise(total, dataset, encoder)
    return total


def _summarise(total: Encoded, dataset: Dataset, encoder: Encoder) -> None:
    skipped = [f"{name} ({reason})" for name, reason in sorted(total.skipped.items())]
    if not total.samples:
        raise ToolkitError(f"--data holds no usable image; the first is {skipped[0]}.")
    listed = f"{len(dataset.examples):,}{' or more' if dataset.rest else ''}"
    origin = f"of {listed} images" if dataset.has_images else "drawn images"
    keys = {key for sample in total.samples for key in (sample.latent, sample.text) if key}
    say(
        f"Training on {len(total.samples):,} {origin}; {gibibytes(encoder.cache.size_of(keys))} "
        f"cached in {encoder.cache.folder}."
    )
    if len(shapes := {sample.shape for sample in total.samples}) > 1:
        say(f"They fall into {len(shapes)} aspect buckets.")
    if len(set(total.repeats)) > 1:
        say(f"kohya folder names repeat them {min(total.repeats)} to {max(total.repeats)} times.")
    if total.cut_captions:
        say(f"The text encoder's token limit cuts {plural(total.cut_captions, 'caption')}.")
    for line in skipped[:LISTED_SKIPS]:
        say(f"Skipped {line}.")
    if len(skipped) > LISTED_SKIPS:
        say(f"Skipped {len(skipped) - LISTED_SKIPS:,} more; skipped.txt lists all.")
