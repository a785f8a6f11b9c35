"""Filling the cache: captions to embeddings, and images or prompts to latents."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lcm_toolkit.data.cache import Cache, cache_key
from lcm_toolkit.data.examples import Example
from lcm_toolkit.data.images import READER_VERSION, UnreadableImage, levels_to_pixels, read_levels
from lcm_toolkit.diffusion.randomness import Randomness, Stream, send
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.models.autoencoder import Autoencoder, vae_dtype
from lcm_toolkit.models.clip import ClipModel, clip_identity
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.models.families import Condition, Framing
from lcm_toolkit.settings import TrainSettings

READER_THREADS = 16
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


def stack(rows: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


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
    def _text_encoder(self) -> Callable[[Sequence[str]], Condition]:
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
        """The prompts' embeddings on the device, with the framing of an uncropped picture."""
        framing = {"framing": torch.tensor(Framing.whole(self.resolution), dtype=torch.float32)}
        rows = [framing | (self.cache[key] if key else {}) for key in self._embed(prompts)]
        return {name: send(value, self.device) for name, value in stack(rows).items()}

    def unconditional(self, negative_prompt: str = "") -> Condition:
        text = self.condition([negative_prompt])
        del text["framing"]
        return text if negative_prompt else self.family.unconditional(text)

    def encode_images(self, examples: Sequence[Example]) -> Encoded:
        vae = self.family.source.fingerprint(*self.family.image_components)
        shape, dtype = self.family.latent_shape(self.resolution), vae_dtype(self.teacher.dtype)
        recipe = [vae, str(dtype), READER_VERSION, shape, self.bucket_step]
        recipe += filter(None, [self.family.latent_shift])
        result, keys = Encoded(), {}
        for index, example in enumerate(examples):
            assert example.image
            try:
                content = hashlib.sha256(example.image.read_bytes()).hexdigest()
                keys[index] = cache_key("image", recipe, content, example.original_size())
            except OSError as error:
                result.skipped[str(example.image)] = str(error.strerror)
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
                key: pool.submit(read_levels, x.image, *size)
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
            pixels, framing = reads[key].result()
            original = examples[key].original_size() or framing[:2]
            shapes[pixels.shape].append((key, pixels, (*original, *framing[2:])))
        for alike in shapes.values():
            names, images, framings = zip(*alike, strict=True)
            if any(key not in self.cache for key in names):
                pixels = levels_to_pixels(torch.stack(images).to(self.device))
                mean, spread = self._autoencoder.encode(pixels)
                frames = torch.tensor(framings, dtype=torch.float32)
                self._store(list(names), {"mean": mean, "spread": spread, "framing": frames}, "VAE")
        return {index: faults[key] for index, key in keys.items() if key in faults}

    def draw_images(
        self, prompts: Sequence[str], numbers: range, settings: TrainSettings
    ) -> Encoded:
        seed, guidance, steps = settings.seed, settings.usual_guidance, settings.draw_steps
        recipe = [
            self.family.source.fingerprint("unet", *self.family.text_components),
            self.family.noise_config(),
            self.family.source.index.get("force_zeros_for_empty_prompt"),
            settings.negative_prompt,
            *(str(self.teacher.dtype), self.resolution, seed, guidance, steps),
        ]
        shared = cache_key(recipe)
        keys = [cache_key("drawn", shared, *pair) for pair in zip(prompts, numbers, strict=True)]
        if any(key not in self.cache for key in keys):
            condition = self.condition(prompts)
            random = Randomness(seed, Stream.DRAWING, numbers, self.device)
            noise = random.normal(self.family.latent_shape(self.resolution))
            mean = self.teacher.solve(noise, condition, guidance, steps)
            spread = torch.zeros_like(mean[:, :1, :1, :1])
            latents = {"mean": mean, "spread": spread, "framing": condition["framing"]}
            self._store(keys, latents, "teacher")
        return self._with_text(Encoded(repeats=[1] * len(keys)), keys, prompts)

    def _with_text(self, result: Encoded, latents: list[str], captions: Sequence[str]) -> Encoded:
        shapes = (self.cache.shape_of(key, "mean")[-2:] for key in latents)
        result.samples = list(map(Sample, latents, self._embed(captions), shapes, strict=True))
        if captions and self.family.reads_text:
            tokenizer = self.family.tokenizers[0]
            tokens = tokenizer(list(captions), verbose=False).input_ids
            result.cut_captions = sum(len(ids) > tokenizer.model_max_length for ids in tokens)
        return result

    def _embed(self, prompts: Sequence[str]) -> Sequence[str | None]:
        if not self.family.takes_prompts:
            return [None] * len(prompts)
        recipe = [
            self.family.prompt_digest(),
            self.family.name,
            str(self.teacher.dtype),
            self._clip_identity,
        ]
        keys = {prompt: cache_key("text", recipe, prompt) for prompt in prompts}
        if any(key not in self.cache for key in keys.values()):
            texts = self._text_encoder(list(keys))
            texts |= {"clip": self._clip.embed_text(list(keys))} if self.clip_model else {}
            self._store(list(keys.values()), texts, "text encoder")
        return [keys[prompt] for prompt in prompts]

    def _store(self, keys: list[str], batch: dict[str, Tensor], stage: str) -> None:
        batch = {name: value.cpu() for name, value in batch.items()}
        if not all(value.isfinite().all() for value in batch.values()):
            raise ToolkitError(
                f"The {stage} gave non-finite values; its weights are damaged, or it needs "
                "--mixed-precision bf16 or no."
            )
        for row, key in enumerate(keys):
            if key not in self.cache:
                self.cache[key] = {name: value[row] for name, value in batch.items()}
