"""Inductive moment matching (arXiv 2503.07565, section 4).

Samples that share their times are compared as sets: the jumps from t must be distributed as the
jumps from a slightly earlier s are.
"""

from typing import Any

lazy from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.consistency import Consistency
from lcm_toolkit.methods.defaults import BySize
lazy from lcm_toolkit.diffusion.times import noise_ratio, time_of_ratio
lazy from lcm_toolkit.methods.micro_batch import MicroBatch

# The paper's a and b.
SIGNAL_POWER, SNR_SHIFT = 2, 4


class Imm(Consistency):
    """Inductive moment matching from scratch."""

    name = "imm"
    noise_ratios = (0.001, 83.0)  # on the paper's path, t up to 0.994
    defaults = Consistency.defaults.updated(
        always={
            "path": "linear",
            "time_scale": BySize(10.0, 1000.0, 1000.0),
            "end_time": "random",
            "grid_size": BySize([129], [4097], [4097]),
            "distance": "mmd",
        }
    )

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        super().check_settings(settings)
        if settings.gap_weighting:
            raise ToolkitError("imm has a weighting of its own; leave out --gap-weighting.")

    def times(self, batch: MicroBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Steps are even in noise over signal, and never pass the jump's end."""
        t = self.start(self.time(batch.random), batch.random)
        r, (low, high) = self.end_before(t, batch), self.range.ratios
        ratio = noise_ratio(self.path, t) - (high - low) / batch.annealed["gaps"]
        return t, time_of_ratio(self.path, ratio.clamp(min=low)).maximum(r), r

    def weight(self, t: Tensor, s: Tensor) -> Tensor:
        """sigmoid(b - logSNR) * (-logSNR' / 2) * alpha^a / (alpha^2 + sigma^2)."""
        (a, b), (a_rate, b_rate) = self.path.coefficients(t), self.path.rates(t)
        relative_noise = b / self.path.std
        log_snr, half_its_fall = 2 * (a / relative_noise).log(), b_rate / b - a_rate / a
        variance = a.square() + relative_noise.square()
        return (SNR_SHIFT - log_snr).sigmoid() * half_its_fall * a**SIGNAL_POWER / variance
