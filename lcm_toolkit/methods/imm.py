"""Inductive moment matching (arXiv 2503.07565, section 4).

Samples that share their times are compared as sets: the jumps from t must be distributed as the
jumps from a slightly earlier s are.
"""

from torch import Tensor

from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.times import noise_ratio, time_of_ratio
from lcm_toolkit.methods.consistency import Consistency

# The paper's a and b.
SIGNAL_POWER, SNR_SHIFT = 2, 4


class MomentMatching(Consistency):
    def times(self, random: Draws) -> tuple[Tensor, Tensor, Tensor]:
        """Steps are even in noise over signal, and never pass the jump's end."""
        t = self.start(self.time(random), random)
        r, (low, high) = self.end_before(t, random), self.range.ratios
        gap = (high - low) / random.draw(lambda _: self.grid_size - 1.0)
        s = time_of_ratio(self.path, (noise_ratio(self.path, t) - gap).clamp(min=low))
        return t, s.maximum(r), r

    def weight(self, t: Tensor, s: Tensor) -> Tensor:
        (a, b), (a_rate, b_rate) = self.path.coefficients(t), self.path.rates(t)
        relative_noise = b / self.path.spread
        log_snr, half_its_fall = 2 * (a / relative_noise).log(), b_rate / b - a_rate / a
        variance = a.square() + relative_noise.square()
        return (SNR_SHIFT - log_snr).sigmoid() * half_its_fall * a**SIGNAL_POWER / variance
