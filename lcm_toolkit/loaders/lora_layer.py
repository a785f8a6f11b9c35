"""What one layer of a LoRA, DoRA or LyCORIS file does to its weight."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

LOHA = {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}
# By variant, the sets of tensors that make a whole update.
FORMS = {
    "LoRA": [{"down", "up"}],
    "LoRA with biases": [{"down", "up", "up_bias"}],
    "Tucker LoCon": [{"down", "mid", "up"}],
    "LoHa": [LOHA, LOHA | {"hada_t1", "hada_t2"}],
    "LoKr": [
        first | second
        for first in ({"lokr_w1"}, {"lokr_w1_a", "lokr_w1_b"})
        for second in (
            {"lokr_w2"},
            {"lokr_w2_a", "lokr_w2_b"},
            {"lokr_w2_a", "lokr_w2_b", "lokr_t2"},
        )
    ],
    "full difference": [{"diff"}, set()],
}
# These may come with any variant. peft's `magnitude` is per output; `dora_scale`'s shape tells.
EXTRAS = {"diff_b", "dora_scale", "magnitude"}
PARTS = EXTRAS.union(*(form for forms in FORMS.values() for form in forms))


@dataclass(frozen=True)
class LoraLayer:
    tensors: dict[str, Tensor]
    # Multiplies the product of the factors. Usually alpha / rank.
    scale: float = 1.0

    @property
    def variant(self) -> str | None:
        """None if a tensor is missing."""
        own = self.tensors.keys() - EXTRAS
        name = next((name for name, forms in FORMS.items() if own in forms), None)
        if not own and "diff_b" not in self.tensors:
            return None
        if name == "LoRA" and own != self.tensors.keys():
            return "LoRA with biases" if "diff_b" in self.tensors else "DoRA"
        return name

    @property
    def rank(self) -> int | None:
        """None where nothing is factorised, and alpha therefore plays no part."""
        names = ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
        return next((len(self.tensors[name]) for name in names if name in self.tensors), None)

    def to(self, device: torch.device) -> LoraLayer:
        return replace(self, tensors={k: x.to(device).float() for k, x in self.tensors.items()})

    def applied(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """The layer's new `weight` and `bias`, where they change. All are fp32, on one device."""
        tensors, new = self.tensors, {}
        if (update := self._update()) is not None:
            new["weight"] = self._renormalised(_sum(parameters["weight"], update))
        if "up_bias" in tensors:
            new["bias"] = _sum(parameters["bias"], self.scale * tensors["up_bias"])
        if "diff_b" in tensors:
            new["bias"] = _sum((parameters | new)["bias"], tensors["diff_b"])
        return new

    def _update(self) -> Tensor | None:
        x = self.tensors
        if "down" in x:
            up = x["up"].flatten(1)
            product = _product(up.T if "mid" in x else up, x["down"], x.get("mid"))
        elif "hada_w1_a" in x:  # Yeh et al. 2024, "Navigating Text-To-Image Customization"
            first, second = (
                _product(x[f"hada_w{n}_a"], x[f"hada_w{n}_b"], x.get(f"hada_t{n}")) for n in "12"
            )
            product = first * second
        elif any(name.startswith("lokr") for name in x):
            first, second = (
                x[f"lokr_w{n}"].flatten(1)
                if f"lokr_w{n}" in x
                else _product(x[f"lokr_w{n}_a"], x[f"lokr_w{n}_b"], x.get(f"lokr_t{n}"))
                for n in "12"
            )
            product = torch.kron(first.contiguous(), second.contiguous())
        else:
            return x.get("diff")
        return product * self.scale

    def _renormalised(self, weight: Tensor) -> Tensor:
        """DoRA (Liu et al. 2024, eq. 5): m V / |V|, with a norm for each entry of m."""
        magnitude = self.tensors.get("magnitude", self.tensors.get("dora_scale"))
        if magnitude is None:
            return weight
        axis = int("dora_scale" in self.tensors and len(magnitude) != len(weight))
        others = [n for n in range(weight.ndim) if n != axis]
        norm = torch.linalg.vector_norm(weight, dim=others, keepdim=True)
        return weight * (magnitude.reshape(norm.shape) / norm.clamp(min=1e-12))


def _product(up: Tensor, down: Tensor, core: Tensor | None) -> Tensor:
    """As (outputs, inputs * kernel). With a Tucker `core`, `up` is (rank, outputs)."""
    if core is None:
        return up @ down.flatten(1)
    return torch.einsum("ij...,ip,jr->pr...", core, up, down.flatten(1)).flatten(1)


def _sum(weight: Tensor, update: Tensor) -> Tensor:
    if len(update) != len(weight):
        raise ValueError("the numbers of outputs differ")
    return weight + update.reshape(weight.shape)
