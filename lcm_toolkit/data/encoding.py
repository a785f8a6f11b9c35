"""Filling the cache: captions to embeddings, and images or prompts to latents."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from lcm_toolkit.data.cache import Cache, cache_key
from lcm_toolkit.data.examples import Example
from lcm_toolkit.data.images import (
    READER_VERSION,
    TimeIds,
    UnreadableImage,
    read_uint8,
    uint8_to_pixels,
)
from lcm_toolkit.diffusion.randomness import SeededStream, Stream, send
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.families import Condition
from lcm_toolkit.families.base import TIME_IDS, PromptEncoder, rows_of
from lcm_toolkit.models.autoencoder import Autoencoder, vae_dtype
from lcm_toolkit.models.clip import ClipModel, clip_identity
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.settings import TrainSettings

READER_THREADS = 16
# The names of a latent's posterior in a cache entry.
MEAN, STD = "mean", "spread"
PIXELS_PER_CHUNK = 4 * 512**2
# Images are read side by side, and the VAE takes as many at a time as suits it.
PIXELS_PER_READING = 16 * 1024**2


class Sample(NamedTuple):
    """The cache keys of one training sample. An unconditional one has no text."""

    latent: str
    text: str | None
    shape: tuple[int, ...]


@dataclass
class Encoded:
    samples: list[Sample] = field(default_factory=list)
    repeats: list[int] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    cut_captions: int = 0
    # Of each example that was taken, skipped ones included.
    digests: list[bytes] = field(default_factory=list)

    def epoch(self) -> list[Sample]:
        """The samples with their repeats, of which only the ratios matter."""
        common = math.gcd(*self.repeats)
        pairs = zip(self.samples, self.repeats, strict=True)
        return [sample for sample, repeats in pairs for _ in range(repeats // common)]


def chunk_size(resolution: int, reading: bool = False) -> int:
    """Samples per network call. It is part of the result's rounding, so the layout has no say."""
    pixels = PIXELS_PER_READING if reading else PIXELS_PER_CHUNK
    return max(1, min(32, pixels // resolution**2))


def chunks(count: int, resolution: int) -> list[range]:
    size = chunk_size(resolution)
    return [range(count)[start : start + size] for start in range(0, count, size)]


class Encoder:
    """Loads the VAE and text encoders only if the cache lacks something; drop it to free them.

    A chunk with anything missing is computed whole, because a kernel's rounding depends on its
    batch, and an interrupted build must give the same bits as an unbroken one.
    """

    def __init__(
        self,
        teacher: Denoiser,
        cache: Cache,
        resolution: int,
        bucket_step: int = 0,
        clip_model: str | None = None,
    ) -> None:
        self.teacher, self.cache, self.clip_model = teacher, cache, clip_model
        self._clip_identity = clip_model and clip_identity(clip_model)
        self.resolution, self.bucket_step = resolution, bucket_step
        self.family, self.device = teacher.family, teacher.device

    @cached_property
    def _text_encoder(self) -> PromptEncoder:
        return self.family.prompt_encoder(self.device, self.teacher.dtype)

    @cached_property
    def _clip(self) -> ClipModel:
        try:
            return ClipModel(str(self.clip_model), self.device)
        except Exception as error:  # its downloads and its loaders share no error
            raise ToolkitError(f"Cannot load {self.clip_model}: {first_line(error)}.") from error

    @cached_property
    def _autoencoder(self) -> Autoencoder:
        return Autoencoder(self.family, self.device, self.teacher.dtype, without="decoder")

    def condition(self, prompts: Sequence[str]) -> Condition:
        """The prompts' embeddings on the device, with the time ids of an uncropped image."""
        whole = {TIME_IDS: torch.tensor(TimeIds.whole(self.resolution), dtype=torch.float32)}
        return self._sent(
            [whole | (self.cache[key] if key else {}) for key in self._embed(prompts)]
        )

    def negative(self, prompt: str) -> Condition:
        """The single row of guidance's second branch."""
        return self._sent([self.cache[key] if key else {} for key in self._embed([prompt], True)])

    def _sent(self, rows: list[Condition]) -> Condition:
        return {name: send(x, self.device) for name, x in self.family.collate(rows).items()}

    def encode_images(self, examples: Sequence[Example]) -> Encoded:
        vae = self.family.source.fingerprint(*self.family.image_components)
        shape, dtype = self.family.latent_shape(self.resolution), vae_dtype(self.teacher.dtype)
        recipe = [vae, str(dtype), READER_VERSION, shape, self.bucket_step]
        recipe += filter(None, [self.family.latent_shift])
        result, keys = Encoded(), {}
        for index, example in enumerate(examples):
            content = None
            try:
                content = example.image_digest()
                keys[index] = cache_key("image", recipe, content, example.original_size())
            except OSError as error:
                result.skipped[str(example.image)] = str(error.strerror)
            result.digests.append(example.digest(content))
        if any(key not in self.cache for key in keys.values()):
            for index, reason in self._encode({keys[i]: examples[i] for i in keys}, keys).items():
                result.skipped[str(examples[index].image)] = reason
                del keys[index]
        result.repeats = [examples[index].repeats for index in keys]
        return self._with_text(result, list(keys.values()), [examples[i].text() for i in keys])

    def _encode(self, examples: dict[str, Example], keys: dict[int, str]) -> dict[int, str]:
        """Encode the readable images, by shape, and return why the others are not."""
        size = (self.resolution, self.bucket_step)
        with ThreadPoolExecutor(READER_THREADS) as pool:
            reads = {
                key: pool.submit(read_uint8, x.image, *size)
                for key, x in examples.items()
                if x.image
            }
        faults = {
            key: str(x.exception())
            for key, x in reads.items()
            if isinstance(x.exception(), UnreadableImage)
        }
        shapes = defaultdict(list)
        for key in (key for key in reads if key not in faults):
            pixels, time_ids = reads[key].result()
            original = examples[key].original_size() or time_ids[:2]
            shapes[pixels.shape].append((key, pixels, (*original, *time_ids[2:])))
        for alike in shapes.values():
            names, images, ids = zip(*alike, strict=True)
            if any(key not in self.cache for key in names):
                pixels = uint8_to_pixels(torch.stack(images).to(self.device))
                mean, std = (x.cpu() for x in self._autoencoder.encode(pixels))
                latents = {MEAN: mean, STD: std, TIME_IDS: torch.tensor(ids, dtype=torch.float32)}
                self._store(names, rows_of(latents), "VAE")
        return {index: faults[key] for index, key in keys.items() if key in faults}

    def generate_images(
        self, examples: Sequence[Example], numbers: range, settings: TrainSettings
    ) -> Encoded:
        seed, guidance, steps = settings.seed, self.teacher.guidance.scale, settings.draw_steps
        prompts = [example.text() for example in examples]
        recipe = [
            self.family.source.fingerprint(self.family.component, *self.family.text_components),
            self.family.noise_config(),
            self.family.prompt_options(),
            settings.negative_prompt,
            *(str(self.teacher.dtype), self.resolution, seed, guidance, steps),
        ]
        shared = cache_key(recipe)
        keys = [cache_key("drawn", shared, *pair) for pair in zip(prompts, numbers, strict=True)]
        if any(key not in self.cache for key in keys):
            condition = self.condition(prompts)
            random = SeededStream(seed, Stream.GENERATION, numbers, self.device)
            noise = random.normal(self.family.latent_shape(self.resolution))
            grid = self.teacher.schedule.points(self.family.teacher_times(steps, self.resolution))
            mean = self.teacher.sample(noise[None], condition, grid)
            latents = {
                MEAN: mean,
                STD: torch.zeros_like(mean[:, :1, :1, :1]),
                TIME_IDS: condition[TIME_IDS],
            }
            self._store(keys, rows_of(latents), "teacher")
        result = Encoded(
            repeats=[1] * len(keys), digests=[example.digest() for example in examples]
        )
        return self._with_text(result, keys, prompts)

    def _with_text(self, result: Encoded, latents: list[str], captions: Sequence[str]) -> Encoded:
        shapes = (self.cache.shape_of(key, MEAN)[-2:] for key in latents)
        result.samples = list(map(Sample, latents, self._embed(captions), shapes, strict=True))
        if captions and self.family.reads_text:
            result.cut_captions = self.family.count_truncated(captions)
        return result

    def _embed(self, prompts: Sequence[str], negative: bool = False) -> Sequence[str | None]:
        if not self.family.takes_prompts:
            return [None] * len(prompts)
        recipe = [
            self.family.prompt_digest(),
            self.family.name,
            str(self.teacher.dtype),
            self._clip_identity,
            *(["negative", self.family.prompt_options()] if negative else []),
        ]
        keys = {prompt: cache_key("text", recipe, prompt) for prompt in prompts}
        if any(key not in self.cache for key in keys.values()):
            rows = self._text_encoder(list(keys), negative)
            if self.clip_model:
                rows = [
                    x | {"clip": y}
                    for x, y in zip(rows, self._clip.embed_text(list(keys)), strict=True)
                ]
            self._store(list(keys.values()), rows, "text encoder")
        return [keys[prompt] for prompt in prompts]

    def _store(self, keys: Sequence[str], rows: list[Condition], stage: str) -> None:
        rows = [{name: value.cpu() for name, value in row.items()} for row in rows]
        if not all(value.isfinite().all() for row in rows for value in row.values()):
            raise ToolkitError(
                f"The {stage} gave non-finite values; its weights are damaged, or it needs "
                "--mixed-precision bf16 or no."
            )
        for key, row in zip(keys, rows, strict=True):
            if key not in self.cache:
                self.cache[key] = row
