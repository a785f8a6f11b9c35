"""Scores and same-seed images of several ways to sample, as every report shows them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL import Image

from lcm_toolkit.console import plural
from lcm_toolkit.evaluation.intervals import Score

type Role = Literal["teacher", "undistilled", "solver", "student", "other"]

# Each score's heading. The first fair one that a comparison has decides its verdict.
METRICS = {
    "dino_frechet": "DINOv2 Fréchet",
    "dino_kernel": "DINOv2 kernel",
    "resnet_frechet": "ResNet-50 Fréchet",
    "fid": "FID",
    "patch_distance": "Patch distance",
    "clip_score": "CLIP score",
    "precision": "Precision",
    "recall": "Recall",
    "diversity": "Diversity",
}
# A distance within this factor of the best is as good, for choosing the steps.
NEARLY = 1.1


def markdown_text(value: object) -> str:
    """Keep users' words from being read as Markdown or HTML."""
    flat = " ".join(str(value).split())
    return re.sub(r"[&<>\\`*\[\]|#~$]|\b_|_\b", lambda match: f"&#{ord(match[0])};", flat)


def _formatted(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


@dataclass
class Row:
    name: str
    role: Role
    steps: int
    network_calls: int
    milliseconds: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    images: list[Image.Image] = field(default_factory=list)
    pseudovalues: dict[str, Sequence[float]] = field(default_factory=dict)

    def record(self, scores: dict[str, Score]) -> None:
        for name, score in scores.items():
            self.scores[name], self.pseudovalues[name] = score

    def score(self, name: str) -> Score:
        return Score(self.scores[name], self.pseudovalues.get(name, ()))

    @property
    def margins(self) -> dict[str, float]:
        """Half the width of each score's 95% interval."""
        return {name: self.score(name).margin() for name in self.pseudovalues}

    @property
    def label(self) -> str:
        return f"{self.name}, {plural(self.steps, 'step')}" if self.steps else self.name


@dataclass
class Comparison:
    rows: list[Row]
    prompts: list[str]
    samples: int
    reference: str
    # What the latencies include, and the device that they were taken on.
    timing: str
    # What to pass to a stock pipeline; None for an unconditional model.
    guidance_scale: float | None
    # The scores of one set of teacher samples against another of the same size.
    noise_floor: dict[str, float] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    # A student that was trained against DINOv2 is not judged by it.
    trained_on_dino: bool = False
    # Tells this student's report from another's, without naming a path.
    student_id: str = ""

    @property
    def metrics(self) -> list[str]:
        return [name for name in METRICS if any(name in row.scores for row in self.rows)]

    @property
    def deciding_metric(self) -> str:
        fair = (x for x in self.metrics if not (self.trained_on_dino and x.startswith("dino")))
        return next(fair)

    def verdict(self) -> str:
        metric = self.deciding_metric
        students = sorted((r for r in self.rows if r.role == "student"), key=lambda r: r.steps)
        best = min((row.score(metric) for row in students), key=lambda score: score.value)
        # Fewer steps must be shown to come near the best, not merely be hard to tell from it.
        allowed = Score(NEARLY * best.value, [NEARLY * x for x in best.pseudovalues])
        good = (x for x in students if x.score(metric).is_below(allowed))
        # Patches cannot tell a sharp image from a sharp jumble, so they never argue for fewer.
        chosen = students[-1] if metric == "patch_distance" else next(good, students[-1])
        advice = plural(chosen.steps, "step")
        if self.guidance_scale is not None:
            advice += f" at guidance_scale {self.guidance_scale:g}"
        rivals = [
            r for r in self.rows if r.steps == chosen.steps and r.role in ("undistilled", "other")
        ]
        rivals += [
            r for r in self.rows if r.role == "solver" and r.network_calls == chosen.network_calls
        ]
        if not rivals:
            return f"Use {advice}."
        rivals.sort(key=lambda row: row.scores[metric])
        own = chosen.score(metric)

        def against(row: Row) -> str:
            figures = map(_formatted, (own.value, row.scores[metric]))
            return f"{row.name} ({METRICS[metric]} {' against '.join(figures)})"

        if winners := [row for row in rivals if row.score(metric).is_below(own)]:
            return f"With {advice}, the student loses to {against(winners[0])}."
        if ties := [row for row in rivals if not own.is_below(row.score(metric))]:
            return f"With {advice}, there is no measurable difference from {against(ties[0])}."
        return f"Use {advice}: the student beats its closest rival, {against(rivals[0])}."

    def table(self) -> list[list[str]]:
        """The heading and the rows, as text."""

        def cells(scores: dict[str, float], margins: dict[str, float]) -> list[str]:
            texts = {name: _formatted(value) for name, value in scores.items()}
            texts |= {name: f"{texts[name]} ± {_formatted(x, 2)}" for name, x in margins.items()}
            return [texts.get(name, "") for name in self.metrics]

        lines = [["", "Network calls", "ms per image", *(METRICS[name] for name in self.metrics)]]
        for row in self.rows:
            latency = _formatted(row.milliseconds) if row.milliseconds else ""
            lines.append(
                [row.label, str(row.network_calls), latency, *cells(row.scores, row.margins)]
            )
        if self.noise_floor and self.noise_floor != self.rows[0].scores:
            lines.append(["Noise floor", "", "", *cells(self.noise_floor, {})])
        return lines

    def footnote(self) -> str:
        floor = self.noise_floor and self.noise_floor == self.rows[0].scores
        return (
            f"{self.samples} samples against {self.reference}, with 95% intervals; "
            "lower distances are better"
            f"{', and the teacher row is the noise floor' if floor else ''}. Times: {self.timing}."
            + (" The student was trained against DINOv2, which flatters it." * self.trained_on_dino)
        )

    def as_markdown(self) -> str:
        cells = [[markdown_text(cell) for cell in line] for line in self.table()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        lines = [
            [line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:], strict=True)]
            for line in cells
        ]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"{markdown_text(self.verdict())}\n\n{table}\n\n{markdown_text(self.footnote())}"

    def as_json(self) -> dict[str, Any]:
        left_out = {"images", "pseudovalues"}
        rows = [
            {k: v for k, v in vars(row).items() if k not in left_out} | {"margins": row.margins}
            for row in self.rows
        ]
        return {"verdict": self.verdict(), **vars(self), "rows": rows}
