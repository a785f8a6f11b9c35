"""Users' files, as they really save them, and the cache built from them."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from support import assert_same_weights, build

from lcm_toolkit import ToolkitError, evaluate, train
from lcm_toolkit.data import images as image_files
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.data.cache import Cache
from lcm_toolkit.data.encoding import Encoder, Sample
from lcm_toolkit.data.images import UnreadableImage, bucket, read_image, read_uint8, to_pixels
from lcm_toolkit.data.sources import read_dataset
from lcm_toolkit.diffusion.randomness import SeededStream, Stream
from lcm_toolkit.families.base import TIME_IDS, Family
from lcm_toolkit.methods.lcm import LcmLora

CPU = torch.device("cpu")


def test_pictures_look_as_a_viewer_shows_them(tmp_path):
    levels = np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8)
    levels[..., 3] = np.where(levels[..., 3] > 128, 255, 0)
    colour, grey = Image.fromarray(levels[..., :3]), Image.fromarray(levels[..., 0])
    on_white = Image.fromarray(np.where(levels[..., 3:] > 0, levels[..., :3], np.uint8(255)))
    turned = Image.Exif()
    turned[0x0112] = 6
    cases = {
        "turned.png": (colour.rotate(90), {"exif": turned}, colour),
        "clear.png": (Image.fromarray(levels), {}, on_white),
        "grey.png": (grey, {}, grey.convert("RGB")),
        "deep.png": (
            Image.fromarray(levels[..., 0].astype(np.uint16) * 257),
            {},
            grey.convert("RGB"),
        ),
        "unit.tif": (Image.fromarray(levels[..., 0] / np.float32(255)), {}, grey.convert("RGB")),
        "float.tif": (grey.convert("F"), {}, grey.convert("RGB")),
        "integer.tif": (grey.convert("I"), {}, grey.convert("RGB")),
        "print.tif": (colour.convert("CMYK"), {}, colour),
    }
    for name, (stored, options, shown) in cases.items():
        stored.save(tmp_path / name, **options)
        assert torch.equal(read_image(tmp_path / name, 8)[0], to_pixels(shown)), name


def test_sdxl_framing_is_height_first_and_locates_the_crop(tmp_path):
    wide = Image.new("RGB", (96, 32), "black")
    wide.paste("white", (24, 0, 72, 32))
    wide.save(tmp_path / "wide.png")
    pixels, framing = read_image(tmp_path / "wide.png", 16)
    assert framing == (32, 96, 0, 16, 16, 16)
    assert pixels.min() == 1


def test_an_oversized_picture_is_refused_before_decoding(images, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_PIXELS", 100)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda self: pytest.fail("decoded"))
    with pytest.raises(UnreadableImage, match="limit of 100 pixels"):
        read_image(images / "0.png", 8)


def test_skipped_files_are_named_and_the_rest_train(quick, images, tmp_path, capsys):
    (images / "0.png").write_bytes((images / "0.png").read_bytes()[:200])
    (images / "1.png").write_text("<html>404</html>")
    (images / "2.txt").unlink()
    (images / "3.txt").write_text("word " * 100)
    (images / "4.txt").write_bytes("café".encode("cp1252"))
    (images / "6.HEIC").write_bytes(b"")
    run = train("lcm-lora", **quick(tmp_path / "run", data=images, validate_every=3))
    said, listed = capsys.readouterr().err, (run / "skipped.txt").read_text()
    assert "Training on 2 of 7 images" in said
    assert "1 caption" in said
    for line in ("0.png: image file is truncated", "1.png: not an image", "2.png: no caption"):
        assert line in listed
    assert f"4.png: {images / '4.txt'} is not UTF-8" in listed
    assert "6.HEIC: HEIC is not read" in listed


def test_nothing_usable_is_an_error_that_does_not_spoil_the_folder(
    quick, images, prompts_file, tmp_path
):
    for file in images.glob("*.png"):
        file.write_bytes(b"")
    with pytest.raises(ToolkitError, match="no usable image"):
        train("lcm-lora", **quick(tmp_path / "run", data=images))
    run = train("lcm-lora", **quick(tmp_path / "run", data=prompts_file))
    assert not (run / "skipped.txt").exists()
    assert (run / "student.json").exists()


def test_only_what_the_run_uses_is_read(quick, images, tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(
        "lcm_toolkit.data.encoding.read_uint8", lambda *a: read.append(a[0]) or read_uint8(*a)
    )
    small = {"data": images, "max_steps": 2, "batch_size": 2, "cache_dir": tmp_path / "cache"}
    train("lcm-lora", **quick(tmp_path / "run", **small))
    assert len(read) == 4
    assert len(list(tmp_path.glob("cache/*/*/*"))) == 4 + 4 + 1  # the empty prompt too


def nudge_weights(folder):
    (file,) = folder.glob("*.safetensors")
    before = file.stat()
    weights = {name: x + 0.01 * torch.randn_like(x) for name, x in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (lambda t, i: None, set()),
        (lambda t, i: shutil.copy(i / "1.png", i / "0.png"), {"latent"}),
        (lambda t, i: (i / "0.txt").write_text("other"), {"text", "drawn"}),
        (lambda t, i: nudge_weights(t / "vae"), {"latent"}),
        (lambda t, i: edit_json(t / "vae" / "config.json", scaling_factor=0.5), {"latent"}),
        (lambda t, i: nudge_weights(t / "text_encoder"), {"text", "drawn"}),
        (lambda t, i: nudge_weights(t / "unet"), {"drawn"}),
        (
            lambda t, i: edit_json(t / "scheduler" / "scheduler_config.json", beta_end=0.01),
            {"drawn"},
        ),
    ],
)
def test_the_cache_is_never_stale(quick, teachers, images, tmp_path, edit, changed):
    teacher = shutil.copytree(teachers["sd"], tmp_path / "teacher")

    def served():
        method, encoder = build("lcm-lora", **quick(tmp_path / "run", teacher=teacher))
        example = read_dataset(images, reads_text=True).examples[0]
        (encoded,) = encoder.encode_images([example]).samples
        (drawn,) = encoder.generate_images([example], range(1), method.settings).samples
        cache = encoder.cache
        text = cache[encoded.text]["text"]
        return {
            "latent": cache[encoded.latent]["mean"],
            "text": text,
            "drawn": cache[drawn.latent]["mean"],
        }

    before = served()
    edit(teacher, images)
    assert {name for name, x in served().items() if not torch.equal(x, before[name])} == changed


def test_an_interrupted_cache_build_continues_to_the_same_weights(quick, tmp_path, monkeypatch):
    whole = train(
        "lcm-lora",
        **quick(tmp_path / "a", max_samples=40, batch_size=16, cache_dir=tmp_path / "ca"),
    )
    settings = quick(tmp_path / "b", max_samples=40, batch_size=16, cache_dir=tmp_path / "cb")
    store = Cache.__setitem__

    def until_full(self, key, tensors):
        if len(list(self.folder.glob("*/*"))) == 42:
            raise KeyboardInterrupt
        store(self, key, tensors)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Cache, "__setitem__", until_full)
        train("lcm-lora", **settings)
    stored, keep = [], Encoder._store
    monkeypatch.setattr(
        Encoder, "_store", lambda s, keys, *a: stored.append(len(keys)) or keep(s, keys, *a)
    )
    assert_same_weights(whole, train("lcm-lora", **settings))
    assert stored == [8]


def test_a_broken_vae_is_named_and_never_cached(quick, teachers, images, tmp_path):
    teacher = shutil.copytree(teachers["sd"], tmp_path / "teacher")
    (file,) = teacher.glob("vae/*.safetensors")
    save_file({name: x * torch.nan for name, x in load_file(file).items()}, file)
    for _ in range(2):
        with pytest.raises(ToolkitError, match="The VAE gave non-finite"):
            train("lcm-lora", **quick(tmp_path / "run", teacher=teacher, data=images))


@given(st.integers(1, 30), st.integers(1, 3), st.integers(1, 5), st.integers(0, 99))
def test_each_epoch_shows_every_sample_once_in_batches_of_one_shape(count, shapes, size, seed):
    cache = {
        str(n): {"mean": torch.tensor([float(n)]), "spread": torch.zeros(1)} for n in range(count)
    }
    samples = [Sample(key, None, (int(key) % shapes,)) for key in cache]
    encoder = SimpleNamespace(cache=cache, device=CPU, family=Family)
    batches, shown, mixed = Batches(samples, encoder, seed, size), [], 0
    for start in range(count, 2 * count, size):
        passes = batches.micro_batches(range(start, min(start + size, 2 * count)), size)
        mixed += len(passes) > 1
        for numbers in passes:
            values = batches.get(numbers, SeededStream(seed, Stream.TRAINING, numbers, CPU))[0]
            assert len((values % shapes).unique()) == 1
            shown += values.flatten().tolist()
    assert sorted(shown) == list(range(count))
    assert mixed < shapes  # only the leftovers


@given(st.integers(8, 4000), st.integers(8, 4000), st.sampled_from([256, 512, 520, 768, 1024]))
def test_a_bucket_keeps_the_shape_and_the_squares_area(width, height, resolution):
    across, down = bucket(width, height, resolution, 64)
    assert (across - resolution) % 64 == (down - resolution) % 64 == 0
    assert 0.85 < across * down / resolution**2 < 1.15
    assert 0.75 < across / down / min(max(width / height, 0.5), 2) < 1.33


def test_buckets_reach_the_unet_with_sdxls_true_sizes(quick, tmp_path, monkeypatch):
    sizes = {"wide": (192, 96), "tall": (60, 120), "square": (70, 70)}
    for name, size in sizes.items():
        Image.new("RGB", size).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text(name)
    (tmp_path / "square.json").write_text('{"original_width": 900, "original_height": 800}')
    loss, seen = LcmLora.loss, set()

    def watched(self, batch):
        rows = batch.condition[TIME_IDS].int().tolist()
        seen.update((batch.clean.shape[-2:], tuple(row)) for row in rows)
        return loss(self, batch)

    monkeypatch.setattr(LcmLora, "loss", watched)
    train("lcm-lora", **quick(tmp_path / "run", "sdxl", data=tmp_path, resolution=48, max_steps=1))
    assert seen == {
        ((16, 32), (96, 192, 0, 0, 32, 64)),
        ((32, 16), (120, 60, 0, 0, 64, 32)),
        ((24, 24), (800, 900, 0, 0, 48, 48)),
    }


def test_a_grey_teacher_trains_on_the_pictures_brightness(quick, images, tmp_path):
    example = read_dataset(images, reads_text=False).examples[0]
    cached = {}
    for family in ("pixel", "grey"):  # one cache, which must keep them apart
        encoder = build("lcm", **quick(tmp_path / "run", family))[1]
        cached[family] = encoder.cache[encoder.encode_images([example]).samples[0].latent]["mean"]
    brightness = torch.tensor([0.299, 0.587, 0.114]) @ cached["pixel"].flatten(1)
    torch.testing.assert_close(cached["grey"], brightness.view(1, 8, 8), atol=1e-3, rtol=0)
    student = train("lcm-lora", **quick(tmp_path / "run", "grey", data=images, validate_every=3))
    report = evaluate(student, output=tmp_path / "report", samples=8, teacher_steps=2, metrics=[])
    assert report.rows[-1].images[0].mode == "L"
