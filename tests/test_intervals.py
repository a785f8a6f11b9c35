"""Intervals against closed forms, and verdicts against known truths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import seeded

from lcm_toolkit.evaluation import intervals
from lcm_toolkit.evaluation.distances import frechet_distance
from lcm_toolkit.evaluation.intervals import blocks_of, jackknife


@pytest.mark.parametrize("large_block", [1, 250])
def test_a_means_interval_is_students(monkeypatch, large_block):
    monkeypatch.setattr(intervals, "LARGE_BLOCK", large_block)
    values = torch.randn(20, generator=seeded(), dtype=torch.float64)
    score = jackknife(lambda kept: {"mean": values[kept].mean().item()}, blocks_of(20, 20))["mean"]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (score.value - score.margin(), score.value + score.margin()) == pytest.approx(expected)


@given(st.integers(8, 900), st.data())
def test_without_any_block_prompts_still_repeat_in_order(count, data):
    period = data.draw(st.integers(1, count // 2))
    blocks = blocks_of(count, period)
    assert 3 <= len(blocks.unique()) <= 20
    for block in blocks.unique():
        prompts = (torch.arange(count) % period)[blocks != block]
        left = len(prompts.unique())
        assert len(prompts) > max(3, left) and torch.equal(prompts[left:], prompts[:-left])


def winners(trials, second_error):
    """Students that miss the teacher's features in two directions, by 1 and by `second_error`."""
    generator, named = seeded(), []
    for _ in range(trials):
        prompts = torch.randn(200, 6, generator=generator).repeat(2, 1)
        reference, seeds, *own = 0.5 * torch.randn(4, 400, 6, generator=generator)
        errors = torch.eye(6)[:2] * torch.tensor([[1.0], [second_error]])
        sets = dict(enumerate(prompts + seeds + 0.3 * torch.stack(own) + errors[:, None]))
        first, second = jackknife(
            lambda kept, sets=sets, wanted=prompts + reference: {
                name: frechet_distance(x[kept], wanted[kept]) for name, x in sets.items()
            },
            blocks_of(400, 200),
        ).values()
        named.append(first.is_below(second) - second.is_below(first))
    return torch.tensor(named)


def test_equally_good_students_seldom_get_a_winner():
    assert winners(200, 1).abs().sum() <= 10


def test_a_worse_student_is_found():
    assert winners(20, 1.2).sum() >= 17
