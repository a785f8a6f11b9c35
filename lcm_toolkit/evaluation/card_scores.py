"""The part of a model card that holds a student's scores."""

from pathlib import Path

from lcm_toolkit.evaluation.results import Comparison
from lcm_toolkit.files import read_text, write_text

START, END = "<!-- scores: lcm-toolkit evaluate rewrites this part -->", "<!-- end of scores -->"


def scores_section(comparison: Comparison | None) -> str:
    return f"{START}\n\n{comparison.as_markdown() if comparison else 'Not scored yet.'}\n\n{END}"


def scores_in(card: str) -> str:
    """The marked part of one of our cards; empty if its owner has removed it."""
    _, started, rest = card.partition(START)
    inside, ended, _ = rest.partition(END)
    return START + inside + END if started and ended else ""


def with_scores(card: str, section: str) -> str:
    return card.replace(marked, section, 1) if (marked := scores_in(card)) else card


def update_card(card: Path, comparison: Comparison) -> bool:
    """Replace the marked part, keeping whatever the card's owner wrote around it."""
    text = read_text(card) if card.is_file() else ""
    if has_scores := bool(scores_in(text)):
        write_text(card, with_scores(text, scores_section(comparison)))
    return has_scores
