"""`lcm-toolkit play`: a Gradio page whose pictures follow the prompt, a sketch or a webcam."""

import html
from collections.abc import Callable
from functools import partial, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image
lazy import gradio as gr

from lcm_toolkit.console import say
from lcm_toolkit.data.images import UnreadableImage, open_image
from lcm_toolkit.demo.studio import TEACHER_STEPS, Studio
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.settings import PlaySettings

MAX_STEPS, MAX_UPLOAD, MAX_WAITING, HEIGHT = 8, "32mb", 64, 400
# Pictures and uploads are deleted when they are this many seconds old.
KEPT_SECONDS = 600
# Calls take turns in one queue, so that each has the device, and its time, to itself.
IN_TURN: dict[str, Any] = {"concurrency_id": "device", "show_progress": "hidden"}


def play(settings: PlaySettings) -> None:
    if not find_spec("gradio"):
        raise ToolkitError('play needs Gradio; install it with pip install ".[play]".')
    page = serve(settings)
    say(f"Open {page.share_url or page.local_url}; Ctrl+C stops it.")
    page.block_thread()


def serve(settings: PlaySettings) -> gr.Blocks:
    """Start the server and return. All that Gradio would read from the environment is stated."""
    page = build_page(Studio(settings)).queue(max_size=MAX_WAITING)
    try:
        page.launch(
            server_name=settings.host,
            server_port=settings.port,
            share=settings.share,
            prevent_thread_lock=True,
            max_file_size=MAX_UPLOAD,
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            css=".result img { object-fit: contain; }",  # a small model's pictures are enlarged
            quiet=True,
            footer_links=["api"],
            run_history=False,
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,
        )
    except OSError as error:
        raise ToolkitError(
            f"Cannot listen on {settings.host} ({first_line(error).split('. ')[0]}); "
            "choose another --host or --port."
        ) from error
    return page


def build_page(studio: Studio) -> gr.Blocks:
    with gr.Blocks(
        title="lcm_toolkit playground",
        analytics_enabled=False,
        delete_cache=(KEPT_SECONDS // 10, KEPT_SECONDS),
    ) as page:
        controls = _controls(studio, page)
        with gr.Tab("Text"):
            _text_tab(studio, page, controls)
        with gr.Tab("Sketch, webcam or picture"):
            _redraw_tab(studio, controls)
    return page


def _controls(studio: Studio, page: gr.Blocks) -> list[Any]:
    """In the order of the studio's arguments."""
    prompt = gr.Textbox(studio.first_prompt, label="Prompt", autofocus=True, max_lines=1)
    with gr.Row():
        number = partial(gr.Number, precision=0, min_width=80)
        seed = number(0, label="Seed")
        size = [number(studio.resolution, label=x, step=8) for x in ("Width", "Height")]
        steps = gr.Slider(1, MAX_STEPS, studio.steps, step=1, label="Steps", scale=2)
        choices = studio.choices()
        # The studio checks the choice, since a run that is still going changes the list.
        checkpoint = gr.Dropdown(choices, label="Checkpoint", scale=2, allow_custom_value=True)
    gr.on(
        [page.load, checkpoint.focus],
        lambda: gr.update(choices=studio.choices()),
        outputs=checkpoint,
        api_visibility="private",
        show_progress="hidden",
    )
    return [prompt, seed, *size, steps, checkpoint]


def _text_tab(studio: Studio, page: gr.Blocks, controls: list[Any]) -> None:
    @wraps(studio.teacher)  # for the names of the API's arguments
    def compare(*settings: Any) -> Any:
        return *studio.teacher(*settings), settings

    def clear_if_outdated(compared: Any, *settings: Any) -> Any:
        return gr.skip() if settings == compared else (None, None)

    compared = gr.State()  # what this visitor's teacher picture was drawn from
    with gr.Row():
        with gr.Column():
            student = _result("Student")
        with gr.Column():
            teacher = _result("Teacher", f", {TEACHER_STEPS} steps")
            ask = gr.Button("Draw the teacher's picture (Enter)")
    changes = [control.change for control in controls]
    _follow([page.load, *changes], studio.student, controls, student, "draw")
    submits = [ask.click, controls[0].submit]
    _follow(submits, compare, controls[:4], [*teacher, compared], "teacher")
    _follow(changes[:4], clear_if_outdated, [compared, *controls[:4]], teacher)


def _redraw_tab(studio: Studio, controls: list[Any]) -> None:
    def redraw(image: Image.Image | None, *settings: Any) -> Any:
        return gr.skip() if image is None else studio.redraw(image, *settings)

    def sketched(sketch: dict[str, Any] | None, *settings: Any) -> Any:
        image = sketch and sketch["composite"]
        return redraw(image if image and image.getbbox() else None, *settings)

    @wraps(studio.redraw)
    def uploaded(file: str | None, *settings: Any) -> Any:
        try:
            return redraw(open_image(Path(file)) if file else None, *settings)
        except UnreadableImage as error:
            raise ToolkitError(f"Cannot use this file: {error}.") from error

    strength = gr.Slider(0.05, 1, 0.6, step=0.01, label="Strength: how far to depart from it")
    settings = [strength, *controls]
    changes = [control.change for control in settings]
    with gr.Tab("Sketch"), gr.Row():
        brush = gr.Brush(colors=["#d22", "#f90", "#fd3", "#2a4", "#27d", "#000"], default_size=24)
        pad = gr.Sketchpad(
            type="pil",
            label="Sketch",
            brush=brush,
            canvas_size=(512, 512),
            layers=False,
            height=HEIGHT,
        )
        with gr.Column():
            _follow([pad.change, *changes], sketched, [pad, *settings], _result("Redrawn sketch"))
    with gr.Tab("Webcam"), gr.Row():
        camera = gr.Image(type="pil", label="Webcam", sources=["webcam"], streaming=True)
        with gr.Column():
            result = _result("Redrawn webcam")
        # Gradio keeps only the newest frame. A stream holds its queue, so it has one of its own.
        camera.stream(
            _reported(redraw),
            [camera, *settings],
            result,
            stream_every=0.05,
            concurrency_limit=4,
            api_name="webcam",
            api_visibility="private",
        )
    with gr.Tab("Picture"), gr.Row():
        file = gr.File(label="Picture")
        with gr.Column():
            result = _result("Redrawn picture")
        _follow([file.upload, *changes], uploaded, [file, *settings], result, "redraw")


def _result(name: str, detail: str = "") -> list[Any]:
    picture = gr.Image(
        label=name + detail,
        alt_text=name,
        format="png",
        height=HEIGHT,
        elem_classes="result",
        interactive=False,
        buttons=["download"],
    )
    return [picture, gr.Number(label=f"{name}, ms", precision=0, interactive=False)]


def _follow(
    events: list[Any], draw: Callable, inputs: list[Any], outputs: list[Any], api: str | None = None
) -> None:
    """Changes that come while a picture is being drawn count as one."""
    gr.on(
        events,
        _reported(draw),
        inputs,
        outputs,
        api_name=api,
        api_visibility="public" if api else "private",
        trigger_mode="always_last",
        **IN_TURN,
    )


def _reported(draw: Callable) -> Callable:
    @wraps(draw)
    def call(*arguments: Any) -> Any:
        try:
            return draw(*arguments)
        except ToolkitError as error:  # Gradio shows a message as HTML
            raise gr.Error(html.escape(str(error)), print_exception=False) from None

    return call
