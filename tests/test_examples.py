"""Every example runs as written, and the LoRA shapes what it draws."""

import runpy
import sys

import numpy as np
import pytest
import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from PIL import Image
from support import ROOT, flags, python
lazy import av

import lcm_toolkit

EXAMPLES = ROOT / "examples"
EXTRA_FLAGS = {
    "text_to_image": [],
    "image_to_image": ["image"],
    "inpainting": ["image", "mask"],
    "controlnet": ["image", "controlnet"],
    "style_lora": ["style"],
}


def test_no_example_is_left_out():
    assert {file.stem for file in EXAMPLES.glob("*.py")} == {
        *EXTRA_FLAGS,
        "load_from_hub",
        "own_family",
        "own_method",
        "stock_setup",
        "video_to_video",
    }


@pytest.mark.parametrize("family", ["sd", "sdxl"])
@pytest.mark.parametrize("name", EXTRA_FLAGS)
def test_stock_example(name, family, teachers, students, images, tmp_path, monkeypatch):
    student = students("lcm-lora", family)
    unet = UNet2DConditionModel.from_pretrained(teachers[family] / "unet")
    if name == "controlnet":
        control = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 8))
        control.save_pretrained(tmp_path / "control")
    inputs = {
        "image": images / "0.png",
        "mask": images / "1.png",
        "controlnet": tmp_path / "control",
        "style": student,
    }
    given = {"base": teachers[family], "lora": student} | {
        key: inputs[key] for key in EXTRA_FLAGS[name]
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *flags(given)])

    def run():
        torch.manual_seed(0)
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
        return np.asarray(Image.open("picture.png"), float)

    with_lora = run()
    assert np.array_equal(run(), with_lora)
    monkeypatch.setattr("peft.tuners.lora.LoraLayer.disable_adapters", True)
    assert np.abs(run() - with_lora).max() > 3


@pytest.mark.slow
def test_load_from_hub_example(hub, students, tmp_path):
    hub.publish("me/student", students("lcm", "sd"))
    seeded_run = "import runpy, sys, torch; torch.manual_seed(0); runpy.run_path(sys.argv.pop(1))"
    # Compilation has its own test, and takes most of a minute.
    script = EXAMPLES / "load_from_hub.py"
    python(
        "-c",
        seeded_run,
        script,
        "me/student",
        cwd=tmp_path,
        TORCH_COMPILE_DISABLE="1",
        **hub.client,
    )
    pipe = lcm_toolkit.load(students("lcm", "sd"))
    torch.manual_seed(0)
    expected = np.asarray(pipe("a lighthouse at dawn").images[0], float)
    assert np.abs(np.asarray(Image.open(tmp_path / "picture.png")) - expected).mean() < 2


def test_video_to_video_example(students, tmp_path, monkeypatch):
    student, source, target = students("lcm", "sd"), tmp_path / "in.mp4", tmp_path / "out.mp4"
    with av.open(source, "w") as video:
        encoder = video.add_stream("h264", rate=12, width=36, height=16)
        for level in range(0, 250, 50):
            frame = av.VideoFrame.from_image(Image.new("RGB", (36, 16), (level, 0, 0)))
            video.mux(encoder.encode(frame))
        video.mux(encoder.encode())
    monkeypatch.setattr(sys, "argv", list(map(str, ["video", student, source, target, "a fox"])))
    with torch.compiler.set_stance("force_eager"):
        runpy.run_path(str(EXAMPLES / "video_to_video.py"))
        with av.open(source) as video:
            frames = [frame.to_image() for frame in video.decode(video=0)]
        expected = np.stack([*lcm_toolkit.stream(lcm_toolkit.load(student), frames, "a fox")])
    with av.open(target) as video:
        assert video.streams.video[0].average_rate == 12
        found = np.stack([frame.to_image() for frame in video.decode(video=0)])
    assert found.shape == (5, 16, 32, 3)
    brightness = [x.mean(axis=-1).ravel() for x in (found, expected)]  # the codec blurs colours
    assert np.corrcoef(*brightness)[0, 1] > 0.9
