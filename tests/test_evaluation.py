"""Distances against references and closed forms, and the evaluation built on them."""

import json
import os
import re
import shutil
import subprocess
import weakref
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import PROMPTS, seeded, snapshot
from torch.nn import functional
from torch_fidelity.feature_extractor_inceptionv3 import (
    URL_INCEPTION_V3,
    FeatureExtractorInceptionV3,
)
from torch_fidelity.metric_prc import prc_features_to_metric
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance
from torchvision.transforms.functional import gaussian_blur

from lcm_toolkit import ToolkitError, evaluate, load, train
from lcm_toolkit.data.images import to_pixels
from lcm_toolkit.evaluation import distances, metrics
from lcm_toolkit.evaluation.baselines import Baseline, Trial, student_baselines
from lcm_toolkit.evaluation.results import Comparison, Row
from lcm_toolkit.inference.locating import locate

CPU = torch.device("cpu")
HOSTILE = '<script>document.title="ran"</script> **bold** | <img src=x> $x$'


def two_clouds(count, width, seed=0):
    first, second, mixing = (
        torch.randn(n, width, generator=seeded(seed + n)) for n in (count, count + 1, width)
    )
    return first.double(), (second[:count] @ mixing / width**0.5 + 0.3).double()


def reference_metric(metric, first, second, **options):
    features = torch.nn.Identity()
    features.num_features = first.shape[1]
    oracle = metric(feature=features, **options)
    oracle.update(first, real=True)
    oracle.update(second, real=False)
    return oracle.compute()


@given(st.integers(20, 200), st.integers(2, 40), st.integers(0, 99))
def test_distances_agree_with_torchmetrics_and_torch_fidelity(count, width, seed):
    first, second = two_clouds(count, width, seed)
    frechet = reference_metric(FrechetInceptionDistance, first, second)
    kernel, _ = reference_metric(
        KernelInceptionDistance, first, second, subsets=1, subset_size=count
    )
    shares = prc_features_to_metric(first, second, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "BLOCK", 16)
        assert distances.frechet_distance(first, second) == pytest.approx(frechet.item(), abs=1e-4)
        assert distances.kernel_distance(first, second) == pytest.approx(kernel.item(), abs=1e-4)
        assert distances.fraction_inside(first, second) == pytest.approx(
            shares["precision"], abs=1e-4
        )
        assert distances.fraction_inside(second, first) == pytest.approx(shares["recall"], abs=1e-4)


@given(st.floats(-2, 2), st.floats(0.2, 3))
def test_frechet_distance_between_gaussians(shift, spread):
    cloud = two_clouds(300, 6)[0]
    cloud -= cloud.mean(0)
    white = cloud @ torch.linalg.inv(torch.linalg.cholesky(cloud.T.cov())).T
    expected = 6 * (shift**2 + (spread - 1) ** 2)
    assert distances.frechet_distance(white, spread * white + shift) == pytest.approx(
        expected, abs=1e-6
    )


def test_patch_distance_is_the_frechet_distance_of_all_patches(monkeypatch):
    monkeypatch.setattr(distances, "PATCH_SCALES", [1])
    first, second = torch.rand(2, 5, 3, 7, 9, generator=seeded())
    sets = first[:, :1].expand_as(first), second**2  # grey, so its covariance is singular
    own, wanted = (functional.unfold(x, 3).mT.flatten(0, 1) for x in sets)
    expected = 100 * distances.frechet_distance(own, wanted) / wanted.var(0).sum().item()
    assert distances.patch_distance(*map(distances.patches, sets)) == pytest.approx(expected)


def test_kernel_distance_between_gaussians():
    """In one dimension the cubic kernel compares the first three moments."""
    first, second = torch.randn(2, 6000, 1, generator=seeded())
    mean, square, cube = 1.0, 2.0 - 1.0, 4.0  # the moments of N(1, 1) less those of N(0, 1)
    expected = 3 * mean**2 + 3 * square**2 + cube**2
    assert distances.kernel_distance(first, second + 1) == pytest.approx(expected, rel=0.1)


def test_damaged_copies_of_real_pictures_score_worse():
    """Crops of a photograph that matplotlib ships, judged by the real DINOv2."""
    from matplotlib.cbook import get_sample_data

    photo = to_pixels(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))) / 2 + 0.5
    corners = torch.randint(0, 350, (96, 2), generator=seeded()).tolist()
    crops = functional.avg_pool2d(
        torch.stack([photo[:, y : y + 160, x : x + 160] for y, x in corners]), 2
    )
    real, held_out = crops.chunk(2)
    copies = {
        "clean": held_out,
        "blurred": gaussian_blur(held_out, 11, 3.0),
        "noised": (held_out + 0.2 * torch.randn(held_out.shape, generator=seeded())).clamp(0, 1),
        "collapsed": held_out[:2].repeat(24, 1, 1, 1),
    }
    scores = {name: {} for name in copies}
    with torch.no_grad():
        for metric in (metrics.Dino(CPU), metrics.Patches(CPU)):
            reference = metric.features(real, [])
            for name, pictures in copies.items():
                scores[name] |= metric.scores(metric.features(pictures, []), reference, period=2)
    clean = scores.pop("clean")
    for name, damaged in scores.items():
        for metric in ("dino_frechet", "dino_kernel", "patch_distance"):
            assert damaged[metric] > clean[metric], (name, metric)
    assert scores["noised"]["precision"] < clean["precision"]
    assert scores["collapsed"]["recall"] < clean["recall"] / 2
    assert scores["collapsed"]["diversity"] < clean["diversity"] / 100


def test_clip_score_is_open_clips_own_cosine(tiny_clip):
    name = tiny_clip
    model, _, preprocess = open_clip.create_model_and_transforms(name)
    shown = Image.effect_mandelbrot((48, 48), (-2, -1, 1, 1), 20).convert("RGB")
    with torch.no_grad():
        image = model.eval().encode_image(preprocess(shown)[None], normalize=True)
        text = model.encode_text(open_clip.get_tokenizer(name)(["a fox"]), normalize=True)
        found = metrics.Clip(CPU, name).features(to_pixels(shown)[None] / 2 + 0.5, ["a fox"])
    assert found["match"].item() == pytest.approx((image @ text.T).item(), abs=5e-3)
    (Path(name.removeprefix("local-dir:")) / "open_clip_model.safetensors").unlink()
    assert "could not be had" in metrics.load_metrics(["clip"], name, True, CPU)[1]["clip_score"]


def test_fid_feeds_torch_fidelitys_network_its_bytes(tmp_path, monkeypatch):
    """Stand-in weights in torch's cache check the plumbing; nothing is downloaded."""
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, tmp_path / "empty.pth")
        network = FeatureExtractorInceptionV3("fid", ["2048"], tmp_path / "empty.pth")
    for weight in (p for p in network.parameters() if p.ndim == 4):
        torch.nn.init.kaiming_normal_(weight)
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(
        network.state_dict(), tmp_path / "hub" / "checkpoints" / URL_INCEPTION_V3.split("/")[-1]
    )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    levels = torch.randint(256, (2, 3, 16, 16), generator=seeded(), dtype=torch.uint8)
    found = metrics.Inception(CPU).features((levels / 127.5 - 1) / 2 + 0.5, [])["all"]
    assert found.std() > 0.01
    assert torch.equal(found, network.eval()(levels)[0])


@pytest.fixture
def scoring(prompts_file, tmp_path):
    return {
        "prompts": prompts_file,
        "output": tmp_path / "report",
        "cache_dir": tmp_path / "cache",
        "samples": 8,
        "teacher_steps": 3,
        "metrics": [],
    }


@pytest.fixture
def student(students, tmp_path):
    """A copy, because evaluating rewrites the scores in a student's card."""
    return shutil.copytree(students("lcm-lora", "sd"), tmp_path / "student")


def test_the_alternatives_are_scored_at_equal_cost(student, students, scoring):
    rewritten = shutil.copytree(student, student.with_name("rewritten"))
    (student / "README.md").write_text((student / "README.md").read_text() + "\nMy own words.")
    result = evaluate(student, **scoring, compare=[rewritten])
    rows = {(row.name, row.network_calls): row for row in result.rows}
    assert {key: row.steps for key, row in rows.items()} == {
        ("Teacher", 6): 3,
        **{(name, n): n for name in ("Undistilled", "Student", "rewritten") for n in (1, 2, 4)},
        **{("DPM-Solver++", 2 * n): n for n in (1, 2, 4)},
    }
    assert rows["rewritten", 4].scores == pytest.approx(rows["Student", 4].scores, rel=1e-3)
    assert rows["Undistilled", 4].scores != pytest.approx(rows["Student", 4].scores, rel=1e-3)
    assert (
        result.noise_floor == rows["Teacher", 6].scores and result.noise_floor["patch_distance"] > 0
    )

    pipe, trial = load(student), Trial(PROMPTS, 8, 16, seed=0)
    for name in ("Student", "Undistilled"):
        expected = pipe(
            result.prompts[1], num_inference_steps=2, generator=trial.generator(1, False)
        )
        np.testing.assert_allclose(
            *(np.asarray(x, float) for x in (rows[name, 2].images[1], expected.images[0])), atol=1
        )
        pipe.unload_lora_weights()

    stored = json.loads((scoring["output"] / "metrics.json").read_text())
    assert [row["scores"] for row in stored["rows"]] == [row.scores for row in result.rows]
    assert "add dino to --metrics" in stored["missing"]["dino_frechet"]
    card = (student / "README.md").read_text()
    assert result.as_markdown() in card and card.endswith("My own words.")


def test_teacher_features_are_cached_and_pictures_stream(student, scoring, monkeypatch):
    draw, drawn, alive, most = Baseline.generate, [], [], []

    def counted(self, trial, numbers, *arguments):
        pictures = draw(self, trial, numbers, *arguments)
        if len(numbers) > 1:
            drawn.append(self.row.role)
            alive.extend(map(weakref.ref, pictures))
            most.append(sum(image() is not None for image in alive))
        return pictures

    monkeypatch.setattr(Baseline, "generate", counted)
    monkeypatch.setattr("lcm_toolkit.data.encoding.PIXELS_PER_CHUNK", 8 * 16**2)
    first = evaluate(student, **scoring | {"samples": 32})
    assert max(most) <= 16  # the batch in hand, and the one before it
    drawn.clear()
    second = evaluate(student, **scoring | {"samples": 32})
    assert set(drawn) == {"student"}
    for again, row in zip(second.rows, first.rows, strict=True):
        assert again.scores == pytest.approx(row.scores)
    evaluate(student, **scoring | {"guidance": 2})
    assert "teacher" in drawn


def test_real_images_as_the_reference(students, scoring, images, tmp_path):
    student = shutil.copytree(students("lcm", "pixel"), tmp_path / "student")
    scoring |= {"prompts": None, "real": images}
    with pytest.raises(ToolkitError, match="holds 6 readable images"):
        evaluate(student, **scoring)
    for number in range(6, 8):
        Image.fromarray(np.full((8, 8, 3), 30 * number, np.uint8)).save(images / f"{number}.png")
    result = evaluate(student, **scoring)
    assert result.rows[0].scores["patch_distance"] > result.noise_floor["patch_distance"]
    assert result.table()[-1][0] == "Noise floor"


def test_a_report_never_replaces_other_work(student, scoring, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "report.html").write_text("mine")
    for folder in (student, tmp_path / "mine"):
        before = snapshot(folder)
        with pytest.raises(ToolkitError, match="other work"):
            evaluate(student, **scoring | {"output": folder})
        assert snapshot(folder) == before


def test_a_report_is_replaced_only_by_its_own_students(students, tmp_path):
    first, second = (
        shutil.copytree(students(x, "pixel"), tmp_path / x) for x in ("lcm", "lcm-lora")
    )
    scoring = {"output": tmp_path / "report", "samples": 8, "metrics": [], "teacher_steps": 2}
    scoring["teacher"] = json.loads((first / "run.json").read_text())["settings"]["teacher"]
    evaluate(first, **scoring)
    before = snapshot(tmp_path / "report")
    with pytest.raises(ToolkitError, match="another student's report"):
        evaluate(second, **scoring)
    assert snapshot(tmp_path / "report") == before
    evaluate(first, **scoring, seed=1)
    assert snapshot(tmp_path / "report") != before


def row_of(name, role, steps, value, noise=0.01):
    wobble = noise * value * torch.randn(20, generator=seeded(steps + len(name)))
    return Row(name, role, steps, steps, 1, {"fid": value}, [], {"fid": (value + wobble).tolist()})


@pytest.mark.parametrize(
    ("scores", "noise", "rival", "verdict"),
    [
        ((30, 10.5, 10), 0.01, 50, "Use 2 steps at guidance_scale 1: the student beats"),
        ((30, 10.5, 10), 0.3, 50, "Use 4 steps at guidance_scale 1: the student beats"),
        ((30, 20, 10), 0.01, 9, "With 4 steps at guidance_scale 1, the student loses to Published"),
        ((30, 20, 10), 0.3, 9.5, "With 4 steps at guidance_scale 1, there is no measurable"),
        ((30, 20, 10), 0.3, 10.5, "With 4 steps at guidance_scale 1, there is no measurable"),
    ],
)
def test_the_verdict_says_only_what_the_scores_show(scores, noise, rival, verdict):
    rows = [row_of("Student", "student", *x, noise) for x in zip((1, 2, 4), scores, strict=True)]
    rows += [row_of("Published", "other", steps, rival) for steps in (1, 2, 4)]
    assert Comparison(rows, [], 8, "", "", 1.0).verdict().startswith(verdict)


def test_an_untrained_lora_does_not_beat_its_teacher(quick, scoring, tmp_path):
    student = train("lcm-lora", **quick(tmp_path / "run", max_steps=1, learning_rate=1e-12))
    result = evaluate(student, **scoring | {"samples": 24, "guidance": 1})
    rows = [row for row in result.rows if row.role != "solver"]
    assert "no measurable difference from Undistilled" in replace(result, rows=rows).verdict()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_page_opens_in_chromium_and_shows_prompts_as_text(student, scoring, tmp_path):
    rewritten = shutil.copytree(student, student.with_name("<b>rewritten $a_$"))
    result = evaluate(student, **scoring | {"prompts": [HOSTILE], "compare": [rewritten]})
    page = (scoring["output"] / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    probe = """<script>onload = () =>
      document.body.textContent = encodeURIComponent(JSON.stringify({
        title: document.title, text: document.body.innerText,
        drawn: [...document.images].filter(image => image.naturalWidth).length,
        fits: document.documentElement.scrollWidth <= innerWidth}))</script>"""
    (tmp_path / "page.html").write_text(page + probe)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = [
        *("chromium", "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--window-size=500,800", "--dump-dom", (tmp_path / "page.html").as_uri()),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    shown = json.loads(unquote(re.search(r"<body>(.*?)</body>", dom, re.S)[1]))
    assert shown["title"] == "Student report"
    assert HOSTILE in shown["text"] and result.verdict() in shown["text"]
    assert shown["drawn"] == 8 * len(result.rows) + 2  # and the latency and loss charts
    assert shown["fits"]
    assert "<b>" not in (student / "README.md").read_text()


def test_an_add_student_is_not_judged_by_dino(students, scoring, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "lcm_toolkit.evaluation.evaluate.load_metrics",
        lambda wanted, *_: asked.append(wanted) or ([metrics.Patches(CPU)], {}),
    )
    result = evaluate(students("add", "sd"), **scoring | {"metrics": None})
    assert asked == [["dino", "clip", "resnet"]]
    for row in result.rows:
        row.scores |= {"dino_frechet": 1.0, "resnet_frechet": 2.0}
    assert "DINOv2" in result.verdict()
    result.trained_on_dino = True
    assert "ResNet-50" in result.verdict() and "flatters" in result.footnote()


def test_a_cpu_with_bf16_still_fuses_and_scores_in_fp32(students, monkeypatch):
    student = locate(students("lcm-lora", "sd"), {})
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr("lcm_toolkit.inference.loading.size_of", lambda network: "large")
    contender, *_ = student_baselines(student, "Student", "student", None, torch.device("cpu"))
    assert contender.pipeline.unet.dtype == torch.float32
