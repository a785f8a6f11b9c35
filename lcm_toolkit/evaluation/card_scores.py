"""The part of a model card that holds a student's scores."""

from pathlib import Path

from lcm_toolkit.evaluation.results import Comparison
from lcm_toolkit.files import read_text, write_text

START, END = "<!-- scores: lcm-toolkit evaluate rewrites this part -->", "<!-- end of scores -->"


def scores_section(comparison: Comparison | None) -> str:
    return f"{START}\n\n{comparison.as_markdown() if comparison else 'Not scored yet.'}\n\n{END}"


def update_card(card: Path, comparison: Comparison) -> bool:
    """Replace the marked part of one of our cards, keeping whatever its owner wrote around it."""
    before, started, rest = (read_text(card) if card.is_file() else "").partition(START)
    _, ended, after = rest.partition(END)
    if started and ended:
        write_text(card, before + scores_section(comparison) + after)
    return bool(started and ended)
