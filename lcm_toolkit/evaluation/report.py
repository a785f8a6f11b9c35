"""report.html, one self-contained page, and metrics.json with the same scores."""

import base64
import io
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image
lazy from matplotlib.figure import Figure

from lcm_toolkit.evaluation.results import METRICS, Comparison
from lcm_toolkit.files import write_text, write_versioned_json

FORMAT_VERSION = 1
REPORT_FILE, METRICS_FILE = "report.html", "metrics.json"
COLOURS = {
    "teacher": "#222222",
    "undistilled": "#d1495b",
    "solver": "#c98a00",
    "student": "#1f6feb",
    "other": "#2a9d6f",
}
LARGEST_PICTURE = 384
CURVE_POINTS = 300


def write_report(
    folder: Path,
    comparison: Comparison | None,
    log: Sequence[dict[str, Any]] = (),
    better_step: int | None = None,
) -> Path:
    """`log` is a run's metrics.jsonl, and `better_step` a checkpoint that beat the exported one."""
    charts = [
        _quality_against_latency(comparison) if comparison else None,
        _curve(log, "patch_distance", "Validation: patch distance at 4 steps"),
        _curve(log, "diversity", "Validation: variety across seeds (the teacher's is 1)"),
        _curve(log, "loss", "Training loss (says little about quality)"),
        _curve(log, "real_logit", "The critic's logit on real images"),
        _curve(log, "fake_logit", "The critic's logit on the student's"),
    ]
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["embedded"] = _embedded
    page = templates.get_template("report.html.jinja").render(
        comparison=comparison,
        charts=[chart for chart in charts if chart],
        headings=METRICS,
        better_step=better_step,
    )
    write_text(folder / REPORT_FILE, page)
    if comparison:
        write_versioned_json(folder / METRICS_FILE, FORMAT_VERSION, comparison.as_json())
    return folder / REPORT_FILE


def _embedded(image: Image.Image) -> str:
    image, stream = image.copy(), io.BytesIO()
    image.thumbnail((LARGEST_PICTURE, LARGEST_PICTURE))
    image.save(stream, "WEBP", lossless=image.width <= 128, quality=92)
    return _data_url("image/webp", stream)


def _data_url(kind: str, stream: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def _axes(x_label: str, y_label: str) -> Any:
    axes = Figure(figsize=(4.8, 3.3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _chart(title: str, axes: Any) -> dict[str, str]:
    stream = io.BytesIO()
    axes.figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return {"title": title, "source": _data_url("image/svg+xml", stream)}


def _quality_against_latency(comparison: Comparison) -> dict[str, str]:
    metric = comparison.deciding_metric
    axes = _axes("milliseconds per image", METRICS[metric])
    rows = [row for row in comparison.rows if metric in row.scores and row.milliseconds]
    for (name, role), group in groupby(rows, lambda row: (row.name, row.role)):
        points = [(row.milliseconds, row.scores[metric], row.steps) for row in group]
        times, scores, _ = zip(*points, strict=True)
        # Dollar signs would start matplotlib's mathematics.
        axes.plot(times, scores, "o-", color=COLOURS[role], label=name.replace("$", r"\$"))
        for *place, steps in points:
            axes.annotate(steps, place, (4, 5), textcoords="offset points", fontsize=8)
    axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    axes.legend(frameon=False, fontsize=9)
    return _chart("Quality against latency (numbers are steps)", axes)


def _curve(log: Sequence[dict[str, Any]], name: str, title: str) -> dict[str, str] | None:
    values = {row["step"]: row[name] for row in log if row.get(name) is not None}
    if not values:
        return None
    steps, window = list(values), -(-len(values) // CURVE_POINTS)
    groups = [steps[i : i + window] for i in range(0, len(steps), window)]
    means = [sum(values[step] for step in group) / len(group) for group in groups]
    axes = _axes("step", name.replace("_", " "))
    style = "o-" if len(groups) < 30 else "-"
    axes.plot([group[-1] for group in groups], means, style, color=COLOURS["student"], linewidth=1)
    axes.set_ylim(bottom=0 if min(means) >= 0 else None)
    return _chart(title, axes)
