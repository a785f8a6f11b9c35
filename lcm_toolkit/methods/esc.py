"""Explicit shortcut models (arXiv 2512.11831): MeanFlow with a less noisy velocity.

Its other additions are settings: groups of one class, the gradual end time and learned weighting.
"""

lazy import torch
lazy from torch import Tensor

from lcm_toolkit.methods.defaults import BySize
from lcm_toolkit.methods.flow_map_settings import Share
from lcm_toolkit.methods.meanflow import MeanFlow, MeanFlowSettings
from lcm_toolkit.settings import BY_MODEL, BatchSize
lazy from lcm_toolkit.diffusion.schedule import Estimate
lazy from lcm_toolkit.diffusion.solvers import plug_in
lazy from lcm_toolkit.families import Family
lazy from lcm_toolkit.methods.micro_batch import Inputs, MicroBatch


class EscSettings(MeanFlowSettings):
    plug_in_share: Share = BY_MODEL
    """Share of samples whose velocity is the plug-in one, over the samples of their micro-batch."""
    class_group_size: BatchSize = BY_MODEL
    """Batches consist of groups of one class and this size; 1 turns that off."""


class Esc(MeanFlow):
    """An explicit shortcut model from scratch: MeanFlow with less noisy targets."""

    name = "esc"
    Settings = EscSettings
    starts = ("model",)
    defaults = MeanFlow.defaults.updated(
        always={
            "end_time": "gradual",
            "adaptive_constant": 0.001,
            "learned_weighting": True,
            "plug_in_share": BySize(0.5, 0.5, 0.2),
            "class_group_size": BySize(2, 32, 32),
        }
    )

    def __init__(self, settings: EscSettings, family: Family) -> None:
        super().__init__(settings, family)
        self.group_size = settings.class_group_size if family.classes else 1
        self.groups_by_class = self.group_size > 1

    def data_estimate(
        self, own: Estimate, t: Tensor, batch: MicroBatch, inputs: Inputs
    ) -> Estimate:
        """The plug-in estimate, over the rows of its class, or over all for a dropped label."""
        if not self.settings.plug_in_share:
            return own
        allowed = torch.ones(len(t), len(t), dtype=torch.bool, device=self.device)
        if "label" in batch.condition:
            wanted = inputs.condition["label"][:, None]
            allowed = (wanted == batch.condition["label"]) | (wanted == len(self.family.classes))
        uses_it = batch.random.uniform(0, 1) < self.settings.plug_in_share
        return plug_in(self.path, own, t, allowed).where(uses_it, own)
