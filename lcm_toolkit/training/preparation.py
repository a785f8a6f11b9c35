"""Encoding or drawing as many samples as the run will use, shared among its processes."""

import math
from collections.abc import Callable

from lcm_toolkit.console import gibibytes, progress, say
from lcm_toolkit.data.encoding import Encoded, Encoder
from lcm_toolkit.data.sources import Dataset
from lcm_toolkit.diffusion.randomness import permutation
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
        return settings.max_samples or math.ceil(samples_used / DRAWN_REUSE)
    return min(samples_used, len(dataset.examples), settings.max_samples or samples_used)


def chunk_size(resolution: int) -> int:
    """Samples per encoder call. It is part of the result's rounding, so the layout has no say."""
    return max(1, min(32, 4 * 512**2 // resolution**2))


def prepare(
    settings: TrainSettings,
    dataset: Dataset,
    encoder: Encoder,
    team: Team,
    wanted: int,
    out_of_time: Callable[[], bool],
) -> Encoded:
    order = permutation(len(dataset.examples), settings.seed, epoch=0)
    available = len(order) if dataset.has_images else wanted
    size = chunk_size(settings.resolution)

    def encode(positions: range) -> Encoded:
        examples = [dataset.examples[order[position % len(order)]] for position in positions]
        captions = [example.text() for example in examples]
        if dataset.has_images:
            return encoder.encode_images([e.image for e in examples if e.image], captions)
        return encoder.draw_images(
            captions, positions, settings.seed, settings.usual_guidance, settings.draw_steps
        )

    total, position, late = Encoded(skipped=dict(dataset.skipped)), 0, False
    with progress("Encoding" if dataset.has_images else "Drawing", wanted, unit="image") as bar:
        while position < available and len(total.samples) < wanted and not (late and total.samples):
            end = min(available, position + min(size * team.size, wanted - len(total.samples)))
            mine = range(position, end)[team.rank * size : (team.rank + 1) * size]
            for part, part_late in team.gather((encode(mine), out_of_time())):
                total.samples += part.samples
                total.skipped |= part.skipped
                total.cut_captions += part.cut_captions
                late |= part_late
            bar.update(len(total.samples) - bar.n)
            position = end
        bar.total = bar.n
    _summarise(total, dataset, encoder)
    return total


def _summarise(total: Encoded, dataset: Dataset, encoder: Encoder) -> None:
    skipped = [f"{name} ({reason})" for name, reason in sorted(total.skipped.items())]
    if not total.samples:
        raise ToolkitError(f"--data holds no usable image; the first is {skipped[0]}.")
    origin = f"of {len(dataset.examples):,} images" if dataset.has_images else "drawn images"
    keys = {key for sample in total.samples for key in sample if key}
    say(
        f"Training on {len(total.samples):,} {origin}; {gibibytes(encoder.cache.size_of(keys))} "
        f"cached in {encoder.cache.folder}."
    )
    if total.cut_captions:
        say(f"{total.cut_captions:,} captions were cut at the text encoder's token limit.")
    for line in skipped[:LISTED_SKIPS]:
        say(f"Skipped {line}.")
    if len(skipped) > LISTED_SKIPS:
        say(f"Skipped {len(skipped) - LISTED_SKIPS:,} more; skipped.txt lists all.")
