"""Encoding or generating as many samples as the run will use, shared among its processes."""

import itertools
import math
from collections.abc import Callable, Iterator

from accelerate import PartialState

from lcm_toolkit.console import gibibytes, plural, progress, say
from lcm_toolkit.data.encoding import Encoded, Encoder, chunk_size
from lcm_toolkit.data.examples import Dataset, Example
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.runtime.distributed import all_gather
from lcm_toolkit.settings import TrainSettings

# Generating an image costs several training samples, so each is trained on this often.
GENERATED_REUSE = 8
# The most of --max-minutes that may go to encoding or generating.
TIME_FRACTION = 0.25
LISTED_SKIPS = 10


def samples_wanted(settings: TrainSettings, dataset: Dataset, samples_used: int) -> int:
    if not dataset.has_images:
        return min(samples_used, settings.max_samples or math.ceil(samples_used / GENERATED_REUSE))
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
    wanted: int,
    at_least: int,
    out_of_time: Callable[[], bool],
) -> Encoded:
    """Running out of time ends it early, but never below `at_least` samples."""
    examples, process = in_order(dataset, settings.seed), PartialState()
    size = chunk_size(settings.resolution, reading=dataset.has_images)

    def encode(chunk: list[Example], first: int) -> Encoded:
        if dataset.has_images:
            return encoder.encode_images(chunk)
        numbers = range(first, first + len(chunk))
        return encoder.generate_images(chunk, numbers, settings)

    total, position, late = Encoded(), 0, False
    with progress("Encoding" if dataset.has_images else "Generating", wanted, unit="image") as bar:
        while not (late and len(total.samples) >= at_least):
            count = min(size * process.num_processes, wanted - len(total.samples))
            if not (taken := list(itertools.islice(examples, count))):
                break
            start = process.process_index * size
            mine = encode(taken[start : start + size], position + start)
            for part, part_late in all_gather((mine, out_of_time())):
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
    listed = f"{len(dataset.examples) + dataset.unusable:,}{' or more' if dataset.rest else ''}"
    origin = f"of {listed} images" if dataset.has_images else "generated images"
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
