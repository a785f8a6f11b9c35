"""Contact sheets: one row per way of sampling, one column per seed."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from lcm_toolkit.console import plural
from lcm_toolkit.evaluation.results import Comparison, Row
from lcm_toolkit.files import atomic

SHEET_FILE = "samples.png"
COLUMNS = 8
SMALLEST_CELL, LARGEST_CELL = 96, 384
MARGIN, GAP, HEADER = 150, 4, 40


def save_sheet(comparison: Comparison, path: Path) -> None:
    with atomic(path) as partial:
        contact_sheet(comparison.rows, comparison.prompts).save(partial)


def contact_sheet(rows: Sequence[Row], prompts: Sequence[str]) -> Image.Image:
    rows = [row for row in rows if row.images]
    side = rows[0].images[0].width
    cell = min(max(side, SMALLEST_CELL), LARGEST_CELL)
    pitch, top = cell + GAP, HEADER if any(prompts) else GAP
    sheet = Image.new(
        "RGB", (MARGIN + pitch * len(rows[0].images), top + pitch * len(rows)), "white"
    )
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for column, prompt in enumerate(prompts):
        lines = "\n".join(textwrap.wrap(prompt, cell // 8, max_lines=2, placeholder="..."))
        middle = MARGIN + column * pitch + cell // 2
        canvas.multiline_text((middle, top - GAP), lines, "#444", font, "md", 0, "center")
    for index, row in enumerate(rows):
        y = top + index * pitch
        label = [*textwrap.wrap(row.name, 18, max_lines=2), plural(row.steps, "step")]
        if row.milliseconds is not None:
            label.append(f"{row.milliseconds:,.{int(row.milliseconds < 10)}f} ms")
        canvas.multiline_text((10, y + cell // 2), "\n".join(label), "black", font, "lm")
        for column, image in enumerate(row.images):
            resized = image.resize((cell, cell), Image.Resampling.LANCZOS)
            sheet.paste(resized, (MARGIN + column * pitch, y))
    return sheet
