"""`lcm_toolkit.stream`: image-to-image over a video, a camera or any other run of frames."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from PIL import Image

from lcm_toolkit.data.images import as_rgb
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.inference.optimize import for_image_to_image
from lcm_toolkit.runtime.rewrites.frame_batches import Frame, frame_processor
from lcm_toolkit.settings import MAX_SIDE, StreamSettings

type Numbered = tuple[int, Image.Image]


def stream(
    pipe: Any,
    frames: Iterable[Image.Image],
    prompt: str,
    *,
    control: Callable[[Image.Image], Image.Image] | None = None,
    tiny_autoencoder: bool | str | Path = False,
    **settings: Any,
) -> Stream:
    """Redraw each frame with an SD or SDXL student, and return an iterator of the results.

    The keywords are `strength`, `num_inference_steps`, `seed`, `size`, `guidance_scale`,
    `controlnet_conditioning_scale`, `batch_size` and `live`. `control` turns a frame into its
    ControlNet's image, which is otherwise the frame itself. `tiny_autoencoder` (True, a Hub id or a
    folder) encodes and decodes with an `AutoencoderTiny`.
    """
    options = StreamSettings.parse(settings)
    editor = for_image_to_image(pipe, tiny_autoencoder)
    if not hasattr(editor, "controlnet") and (
        control or options.controlnet_conditioning_scale is not None
    ):
        raise ToolkitError("This pipeline has no ControlNet; load it with controlnet=.")
    return Stream(editor, frames, prompt, options, control)


class Stream:
    """Results come in order. `index` is the place in the source of the latest one."""

    def __init__(
        self,
        editor: Any,
        frames: Iterable[Image.Image],
        prompt: str,
        settings: StreamSettings,
        control: Callable[[Image.Image], Image.Image] | None,
    ) -> None:
        self.index, self._taken, self._lock = -1, 0, threading.Lock()
        self._prompts: dict[int, str] = {}
        self._editor, self._settings, self._control = editor, settings, control
        self.set_prompt(prompt)
        self._results = self._run(iter(frames))

    def set_prompt(self, prompt: str, start: int | None = None) -> int:
        """Use `prompt` from the frame numbered `start`, or the next one. Return that number."""
        if not isinstance(prompt, str):
            raise ToolkitError("A stream takes one prompt at a time, as a string.")
        with self._lock:
            start = self._taken if start is None else start
            if start < self._taken:
                raise ToolkitError(f"Frame {start} has begun; the next one is {self._taken}.")
            self._prompts[start] = prompt
        return start

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Image.Image:
        self.index, image = next(self._results)
        return image

    def close(self) -> None:
        """Stop reading the source."""
        self._results.close()

    def _run(self, frames: Iterator[Image.Image]) -> Generator[Numbered]:
        source = (
            _LiveSource(frames, self._settings.batch_size)
            if self._settings.live
            else _Source(frames)
        )
        try:
            if batch := source.take(self._settings.batch_size, wait=True):
                size = self._size(batch[0][1])
                process = frame_processor(self._editor, size, self._settings)
                # With no new frame in hand, those under way go on alone.
                while batch or process.is_busy:
                    yield from process([self._prepared(*frame, size) for frame in batch])
                    batch = source.take(self._settings.batch_size, wait=not process.is_busy)
            if source.error:
                raise source.error
        finally:
            source.ended = True

    def _size(self, first: Image.Image) -> tuple[int, int]:
        width, height = self._settings.size or (side // 8 * 8 for side in first.size)
        if width % 8 or height % 8 or not 8 <= min(width, height) <= max(width, height) <= MAX_SIDE:
            raise ToolkitError(
                f"Cannot stream at {width}x{height}; give multiples of 8, up to {MAX_SIDE}."
            )
        return width, height

    def _prepared(self, index: int, image: Image.Image, size: tuple[int, int]) -> Frame:
        with self._lock:
            self._taken = index + 1
            due = sorted(start for start in self._prompts if start <= index)
            prompt = self._prompts[due[-1]]
            for start in due[:-1]:
                del self._prompts[start]
        image = as_rgb(image).resize(size, Image.Resampling.LANCZOS)
        if self._control is None:
            return Frame(index, prompt, image, image)
        control = as_rgb(self._control(image)).resize(size, Image.Resampling.LANCZOS)
        return Frame(index, prompt, image, control)


class _Source:
    """Every frame, read when it is needed. An error ends it, once the earlier frames are out."""

    def __init__(self, frames: Iterator[Image.Image]) -> None:
        self.ended = False
        self.error: Exception | None = None
        self._frames = self._numbered(frames)

    def _numbered(self, frames: Iterator[Image.Image]) -> Iterator[Numbered]:
        try:
            for index, frame in enumerate(frames):
                if not isinstance(frame, Image.Image):
                    raise ToolkitError(f"Frame {index} is not a PIL image; use Image.fromarray.")
                if self.ended:
                    return
                yield index, frame.copy()  # a reader may use one image for all its frames
        except Exception as error:
            self.error = error

    def take(self, count: int, wait: bool) -> list[Numbered]:
        return list(itertools.islice(self._frames, count))


class _LiveSource(_Source):
    """Reads on a thread of its own, and keeps only the newest frames."""

    def __init__(self, frames: Iterator[Image.Image], kept: int) -> None:
        super().__init__(frames)
        self._newest: deque[Numbered] = deque(maxlen=kept)
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        try:
            for frame in self._frames:
                with self._changed:
                    self._newest.append(frame)
                    self._changed.notify()
        finally:
            with self._changed:
                self.ended = True
                self._changed.notify()

    def take(self, count: int, wait: bool) -> list[Numbered]:
        with self._changed:
            self._changed.wait_for(lambda: self._newest or self.ended or not wait)
            return [self._newest.popleft() for _ in range(len(self._newest))]
