"""A streamed frame is that frame drawn alone. With TEST_CUDA=1 these run on the GPU."""

import itertools
import threading
import weakref

import numpy as np
import pytest
import torch
from diffusers import AutoencoderTiny, ControlNetModel, DiffusionPipeline
from PIL import Image, ImageOps
from support import seeded

from lcm_toolkit import ToolkitError, load, optimize, stream
from lcm_toolkit.runtime.rewrites.frame_batches import OneByOne, Staggered

PROMPT = "a red fox"
FRAMES = [
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 24, 3), dtype=np.uint8))
    for seed in range(7)
]


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def batched(monkeypatch):
    monkeypatch.setattr(OneByOne, "__call__", lambda *_: pytest.fail("took the slow route"))


@pytest.fixture(scope="module")
def fast(students):
    return pair(students("lcm-lora", "sd"))[1]


def pair(student, **options):
    """The reference, and what streams."""
    plain = load(student, dtype=torch.float32, task="image-to-image", **options)
    plain.set_progress_bar_config(disable=True)
    return plain, optimize(load(student, dtype=torch.float32, **options), compile=False)


def alone(pipe, frame, prompt=PROMPT, seed=0, strength=0.5, **call):
    return pipe(prompt, image=frame, strength=strength, generator=seeded(seed), **call).images[0]


def assert_same_frames(found, expected):
    found, expected = (np.stack(list(frames)).astype(int) for frames in (found, expected))
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= 1
    assert len(expected) == 1 or np.abs(expected[0] - expected[1]).max() > 1


@pytest.mark.parametrize(
    ("method", "family", "call", "batch_size"),
    [
        ("lcm-lora", "sd", {}, 1),
        ("lcm-lora", "sd", {"num_inference_steps": 1, "strength": 0.2, "seed": 3}, 3),
        ("lcm", "sd-v", {"num_inference_steps": 2, "guidance_scale": 4.0}, 2),
        ("lcm-lora", "sdxl", {"num_inference_steps": 3, "strength": 0.7}, 2),
        ("lcm", "sdxl", {"strength": 0.05}, 1),
    ],
)
def test_each_frame_is_as_drawn_alone(students, batched, method, family, call, batch_size):
    plain, pipe = pair(students(method, family))
    found = stream(pipe, FRAMES, PROMPT, batch_size=batch_size, **call)
    assert_same_frames(found, [alone(plain, frame, **call) for frame in FRAMES])


@pytest.mark.parametrize(("method", "family"), [("lcm", "sd"), ("lcm-lora", "sdxl")])
def test_with_a_controlnet(students, teachers, batched, method, family):
    unet = DiffusionPipeline.from_pretrained(teachers[family]).unet
    torch.manual_seed(0)
    net = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 8)).eval()
    for weight in net.parameters():
        if not weight.any():  # a new one's outputs are zero
            torch.nn.init.normal_(weight, std=0.2)
    plain, pipe = pair(students(method, family), controlnet=net)
    for scale in ({}, {"controlnet_conditioning_scale": 0.4}):
        found = stream(pipe, FRAMES[:3], PROMPT, control=ImageOps.invert, **scale)
        expected = [alone(plain, x, control_image=ImageOps.invert(x), **scale) for x in FRAMES[:3]]
        assert_same_frames(found, expected)


def test_the_tiny_autoencoder_works_in_both_directions(students, batched, tiny_autoencoder):
    plain, pipe = pair(students("lcm-lora", "sd"))
    plain.vae = AutoencoderTiny.from_pretrained(tiny_autoencoder).to(plain.device)
    found = list(stream(pipe, FRAMES, PROMPT, tiny_autoencoder=tiny_autoencoder))
    assert_same_frames(found, [alone(plain, frame) for frame in FRAMES])


def test_a_student_with_its_own_sampler_goes_frame_by_frame(students):
    plain, pipe = pair(students("meanflow", "sd"))
    assert_same_frames(stream(pipe, FRAMES[:3], PROMPT), [alone(plain, x) for x in FRAMES[:3]])


def test_a_new_prompt_applies_from_the_stated_frame(students, batched):
    plain, pipe = pair(students("lcm-lora", "sdxl"))
    frames = stream(pipe, FRAMES, PROMPT, num_inference_steps=2)
    assert frames.set_prompt("two owls", start=6) == 6
    found = [next(frames)]
    start = frames.set_prompt("a cake")
    assert 0 < start < 6
    with pytest.raises(ToolkitError, match="Frame 0 has begun"):
        frames.set_prompt("too late", start=0)
    prompts = [PROMPT] * start + ["a cake"] * (6 - start) + ["two owls"]
    expected = [alone(plain, *x, num_inference_steps=2) for x in zip(FRAMES, prompts, strict=True)]
    assert_same_frames([*found, *frames], expected)


def test_a_still_scene_does_not_flicker(fast):
    assert len({frame.tobytes() for frame in stream(fast, FRAMES[:1] * 6, PROMPT)}) == 1


def test_frames_of_any_mode_and_size_take_the_first_ones_size(fast):
    clear = Image.new("RGBA", (50, 20))
    frames = [FRAMES[0].resize((27, 18)), FRAMES[1].convert("L"), clear]
    *_, found = results = list(stream(fast, frames, PROMPT))
    assert {frame.size for frame in results} == {(24, 16)}
    white = Image.new("RGB", (9, 9), "white")
    assert_same_frames([found], stream(fast, [white], PROMPT, size=(24, 16)))
    assert list(stream(fast, [], PROMPT)) == []


def test_frames_before_a_broken_one_are_not_lost(fast):
    def source():
        yield from FRAMES[:3]
        raise OSError("unplugged")

    frames = stream(fast, source(), PROMPT)
    assert_same_frames(itertools.islice(frames, 3), stream(fast, FRAMES[:3], PROMPT))
    with pytest.raises(OSError, match="unplugged"):
        next(frames)


def test_a_live_source_drops_stale_frames(fast, monkeypatch):
    started, finished, tick = threading.Event(), threading.Event(), Staggered._tick

    def camera():
        yield FRAMES[0]
        started.wait()
        yield from FRAMES[1:]
        finished.set()

    def slow_tick(self, frames):
        started.set()
        finished.wait()
        tick(self, frames)

    expected = list(stream(fast, [FRAMES[0], FRAMES[-1]], PROMPT))
    monkeypatch.setattr(Staggered, "_tick", slow_tick)
    frames = stream(fast, camera(), PROMPT, live=True)
    found = {frames.index: frame for frame in frames}  # noqa: B035
    assert list(found) == [0, 6]
    assert_same_frames(found.values(), expected)


def test_an_endless_source_is_read_as_needed_and_nothing_is_kept(fast, monkeypatch):
    copies, copy = weakref.WeakValueDictionary(), Image.Image.copy

    def tracked(image):
        result = copy(image)
        copies[id(result)] = result
        return result

    monkeypatch.setattr(Image.Image, "copy", tracked)
    counter = itertools.count()
    frames = stream(fast, (FRAMES[x % 7] for x in counter), "0", num_inference_steps=2)
    for number in range(40):
        next(frames)
        frames.set_prompt(str(number))
    assert next(counter) <= 43 and len(copies) < 12 and len(frames._prompts) <= 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"strength": 0}, "strength"),
        ({"size": (20, 16)}, "multiples of 8"),
        ({"size": (16, 80_000)}, "multiples of 8"),
        ({"frames": [np.zeros((16, 16, 3))]}, "not a PIL image"),
        ({"prompt": [PROMPT]}, "one prompt"),
        ({"control": ImageOps.invert}, "no ControlNet"),
        ({"steps": 2}, "steps"),
    ],
)
def test_bad_input_says_why(fast, call, message):
    with pytest.raises(ToolkitError, match=message):
        list(stream(fast, **{"frames": FRAMES, "prompt": PROMPT} | call))


def test_only_an_sd_student_streams(students, teachers):
    with pytest.raises(ToolkitError, match="not a few-step"):
        stream(load(teachers["sd"]), FRAMES, PROMPT)
    with pytest.raises(ToolkitError, match="SD or SDXL"):
        stream(load(students("lcm", "pixel")), FRAMES, PROMPT)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_half_precision_on_the_fused_kernels(students, batched, family):
    plain = load(students("lcm-lora", family), task="image-to-image")
    found = np.stack(list(stream(plain, FRAMES, PROMPT))).astype(int)
    assert np.abs(found - np.stack([alone(plain, frame) for frame in FRAMES])).mean() < 2
