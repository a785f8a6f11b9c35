"""Score students of any teacher by DINOv2's kernel distance, which has no noise floor."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import DEVICE
from lcm_toolkit.data.images import to_pixels
from lcm_toolkit.evaluation.baselines import Baseline, Trial, teacher_baselines
from lcm_toolkit.evaluation.distances import diversity, kernel_distance
from lcm_toolkit.evaluation.metrics import Dino
from lcm_toolkit.families import Family


class Scores(NamedTuple):
    to_teacher: float
    diversity: float


class DinoScorer:
    """The features of the teacher's samples are kept in `saved`."""

    def __init__(
        self, family: Family, trial: Trial, guidance: float, steps: int, saved: Path
    ) -> None:
        self.dino, self.trial = Dino(DEVICE), trial
        self.teacher = teacher_baselines(family, None, guidance, steps, DEVICE)[0]
        if not saved.exists():
            torch.save(self.features(self.teacher, as_reference=True)[0], saved)
        self.reference = torch.load(saved, weights_only=True)

    @torch.no_grad()
    def features(self, contender: Baseline, as_reference: bool = False) -> tuple[Tensor, None]:
        batches = (contender.generate(self.trial, x, as_reference) for x in self.trial.batches())
        pixels = (torch.stack([to_pixels(x.convert("RGB")) for x in batch]) for batch in batches)
        found = (self.dino.features(x.to(DEVICE) / 2 + 0.5, [])["all"].cpu() for x in pixels)
        return torch.cat(list(found)), None

    def scores(self, features: Tensor) -> Scores:
        own, wanted = (diversity(x, len(self.trial.prompts)) for x in (features, self.reference))
        return Scores(kernel_distance(features, self.reference), own / wanted)
