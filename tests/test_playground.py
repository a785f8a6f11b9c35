"""The playground, through Chromium and through its HTTP API."""

import io
import json
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from diffusers import DiffusionPipeline, DPMSolverMultistepScheduler
from PIL import Image
from support import export, refusal, seeded
lazy from gradio_client import Client, handle_file
lazy from gradio_client.exceptions import AppError
lazy from playwright.sync_api import expect, sync_playwright

from lcm_toolkit import load, train
from lcm_toolkit.demo.playground import serve
from lcm_toolkit.demo.studio import EXPORTED, Studio
from lcm_toolkit.settings import PlaySettings

HOSTILE = '<img src=x onerror="document.title=1"> <b>fox</b>'


@pytest.fixture(scope="module")
def site(students, tmp_path_factory):
    student = students("lcm-lora", "sd")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("gradio")))
        patch.setenv("GRADIO_SERVER_NAME", "localhost")
        page = serve(PlaySettings.parse({"model": student}))
        yield SimpleNamespace(page=page, url=page.local_url, pipe=load(student), student=student)
        page.close()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium on the PATH")
    flags = [
        *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        expect.set_options(timeout=20_000)
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visit(browser, site):
    """Opens the page for a new visitor. It must ask no other host for anything."""
    requested, pages = [], []

    def opened():
        pages.append(page := browser.new_page(viewport={"width": 1100, "height": 900}))
        page.on("request", lambda request: requested.append(request.url))
        page.goto(site.url)
        return page

    yield opened
    for page in pages:
        page.close()
    assert [x for x in requested if x.startswith("http") and not x.startswith(site.url)] == []


def drawn(pipe, prompt, seed=0, **call):
    return pipe(prompt, generator=seeded(seed), **call).images[0]


def is_same(found, expected):
    return found.size == expected.size and np.abs(np.int16(found) - np.int16(expected)).max() <= 1


def shown(page, name, wanted=lambda image: True):
    """The picture with that label, once it is as wanted."""
    picture, deadline = page.get_by_alt_text(name, exact=True), time.monotonic() + 20
    while time.monotonic() < deadline:
        image = Image.open(io.BytesIO(page.request.get(picture.get_attribute("src")).body()))
        if wanted(image):
            return image
        page.wait_for_timeout(100)
    pytest.fail(f"{name} never showed the wanted picture")


def shows(page, name, expected):
    return shown(page, name, lambda image: is_same(image, expected))


def test_each_visitor_sees_their_own_prompt_beside_the_teacher(site, visit, teachers):
    prompts = {visit(): "two owls", visit(): HOSTILE}
    for page, prompt in prompts.items():
        shows(page, "Student", drawn(site.pipe, "a lighthouse at dawn"))
        page.get_by_label("Prompt").fill(prompt[:-4])
    for position in range(-4, 0):
        for page, prompt in prompts.items():
            page.get_by_label("Prompt").press_sequentially(prompt[position])
    assert not is_same(*(shows(x, "Student", drawn(site.pipe, prompts[x])) for x in prompts))
    assert page.title() == "lcm_toolkit playground" and not page.locator("b").count()

    teacher = DiffusionPipeline.from_pretrained(teachers["sd"])
    teacher.scheduler = DPMSolverMultistepScheduler.from_config(
        teacher.scheduler.config, timestep_spacing="trailing"
    )
    page.get_by_label("Prompt").press("Enter")
    guidance = json.loads((site.student / "student.json").read_text())["sampling"]["guidance_scale"]
    shows(page, "Teacher", drawn(teacher, HOSTILE, num_inference_steps=25, guidance_scale=guidance))
    for name in ("Student", "Teacher"):
        assert float(page.get_by_label(f"{name}, ms").input_value()) > 0
    page.get_by_label("Seed").fill("3")
    expect(page.get_by_alt_text("Teacher")).to_have_count(0)


def test_bad_input_gets_a_message_and_the_page_goes_on(site, visit, tmp_path):
    page = visit()
    shown(page, "Student")
    page.get_by_label("Prompt").fill("x" * 200_000)
    expect(page.get_by_text("The prompt is over the limit").first).to_be_visible()
    page.get_by_label("Prompt").fill("a cake")
    page.get_by_label("Width").fill("100000")
    expect(page.get_by_text("must be multiples of 8, from 8 to 32").first).to_be_visible()
    page.get_by_label("Width").fill("24")
    shows(page, "Student", drawn(site.pipe, "a cake", width=24, height=16))

    page.get_by_role("tab", name="Sketch, webcam or picture").click()
    page.get_by_role("tab", name="Picture", exact=True).click()
    (broken := tmp_path / "broken.png").write_text("not a picture")
    page.get_by_test_id("file-upload").last.set_input_files(broken)
    expect(page.get_by_text("Cannot use this file: not an image.")).to_be_visible()
    page.get_by_role("tab", name="Text").click()
    page.get_by_label("Prompt").fill("an owl")
    shows(page, "Student", drawn(site.pipe, "an owl", width=24, height=16))


def test_a_sketch_and_a_webcam_are_redrawn(visit):
    page = visit()
    page.get_by_role("tab", name="Sketch, webcam or picture").click()
    page.get_by_role("button", name="Brush").click()
    box = page.locator("canvas").first.bounding_box()

    def stroke(height):
        page.mouse.move(box["x"] + box["width"] * 0.35, box["y"] + box["height"] * height)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.65, box["y"] + box["height"] * 0.5, steps=3)
        page.mouse.up()

    stroke(0.3)
    first = shown(page, "Redrawn sketch")
    stroke(0.7)
    shown(page, "Redrawn sketch", lambda image: not is_same(image, first))

    page.get_by_role("tab", name="Webcam", exact=True).click()
    page.get_by_text("Click to Access Webcam").click()
    page.get_by_text("Record", exact=True).click()
    first = shown(page, "Redrawn webcam")
    shown(page, "Redrawn webcam", lambda image: not is_same(image, first))


def test_the_http_api(site, images):
    client = Client(site.url, verbose=False, analytics_enabled=False)
    file, _ = client.predict(prompt="a cake", seed=5, steps=2, api_name="/draw")
    assert is_same(Image.open(file), drawn(site.pipe, "a cake", 5, num_inference_steps=2))
    call = {"prompt": "a cake", "width": 24, "strength": 0.4, "api_name": "/redraw"}
    file, _ = client.predict(image=handle_file(images / "0.png"), **call)
    editor, image = load(site.student, task="image-to-image"), Image.open(images / "0.png")
    assert is_same(Image.open(file), drawn(editor, "a cake", image=image, strength=0.4))
    with pytest.raises(AppError, match="no such checkpoint"):
        client.predict(checkpoint="step 999", api_name="/draw")


def test_it_is_private_by_default(site):
    assert site.url.startswith("http://127.0.0.1:")
    assert not (site.page.analytics_enabled or site.page.share)


@pytest.mark.parametrize("method", ["lcm-lora", "lcm"])
def test_a_checkpoint_draws_what_its_export_does(quick, tmp_path, method):
    run = train(method, **quick(tmp_path / "run", checkpoint_every=2, learning_rate=3e-3))
    studio = Studio(PlaySettings.parse({"model": run}))
    assert studio.choices() == [EXPORTED, "step 3", "step 2"]
    earlier = load(export(run, tmp_path / "earlier", "diffusers", "--checkpoint", 2))
    assert is_same(studio.student("a cake", 0, 16, 16, 4, "step 2")[0], drawn(earlier, "a cake"))
    assert not is_same(
        studio.student("a cake", 0, 16, 16, 4, EXPORTED)[0], drawn(earlier, "a cake")
    )


def test_refusals(site, students):
    assert "use generate" in refusal("play", students("lcm", "pixel"))
    assert "another --host or --port" in refusal(
        "play", site.student, "--port", site.page.server_port
    )
