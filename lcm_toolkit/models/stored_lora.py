"""Anyone's LoRA file, matched layer by layer to a model before any of it is applied."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families import Family
from lcm_toolkit.families.base import LoraFactors
from lcm_toolkit.families.lora_origin import origin_of
from lcm_toolkit.loaders.lora_file import LoraFile
from lcm_toolkit.loaders.lora_layer import LoraLayer
from lcm_toolkit.runtime.precision import stochastically_rounded


class StoredLora:
    def __init__(self, path: Path, family: Family) -> None:
        self.path, self.family, self.file = path, family, LoraFile(path)
        # By component, and by path inside it.
        self.layers: dict[str, dict[str, LoraLayer]] = defaultdict(dict)
        # What keeps it from being a plain LoRA, if anything does.
        self.variant: str | None = None
        unmatched = dict(self.file.layers)
        for component in (family.component, *family.text_encoders):
            if unmatched:
                self._match(component, unmatched)
        if unmatched:
            raise self._mismatch(f"the model has no layer {min(unmatched)}")

    def _match(self, component: str, unmatched: dict[str, LoraLayer]) -> None:
        family = self.family
        model = (
            family.skeleton if component == family.component else family.source.skeleton(component)
        )
        paths = {
            name.replace(".", "_"): path
            for path, module in model.named_modules()
            if isinstance(getattr(module, "weight", None), Tensor)
            for name in family.lora_names(component, path)
        }
        for name in list(unmatched):
            if path := paths.get(name.replace(".processor.", ".").replace(".", "_")):
                self._add(component, path, model.get_submodule(path), unmatched.pop(name))

    def _add(self, component: str, path: str, skeleton: nn.Module, layer: LoraLayer) -> None:
        try:
            _applied(layer, skeleton)  # on the meta device, so only shapes count
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise self._mismatch(f"its layer {path} has another shape") from error
        if not _is_same(self.layers[component].setdefault(path, layer), layer):
            raise ToolkitError(f"{self.path} changes {path} twice, under two names.")
        if layer.variant != "LoRA":
            self.variant = self.variant or layer.variant
        elif not isinstance(skeleton, nn.Linear | nn.Conv2d):
            self.variant = self.variant or "LoRA of embeddings"

    def _mismatch(self, reason: str) -> ToolkitError:
        origin, own, base = origin_of(self.file), self.family.title, self.family.source.name
        if origin in (None, own):
            return ToolkitError(f"{self.path} does not fit the {own} model {base}: {reason}.")
        return ToolkitError(
            f"{self.path} is a LoRA for {origin}, and does not fit the {own} model {base}."
        )

    @property
    def files(self) -> list[Path]:
        """All that decides its effect."""
        return [self.path, *filter(None, [self.file.config_file])]

    @torch.no_grad()
    def merge_into(self, model: nn.Module, component: str, strength: float = 1.0) -> None:
        """Move each weight `strength` of the way to its adapted value."""
        for path, layer in self.layers.get(component, {}).items():
            module = model.get_submodule(path)
            for name, adapted in _applied(layer, module).items():
                weight = module.get_parameter(name)
                merged = weight.float().lerp(self._checked(adapted, path), strength)
                weight.data = stochastically_rounded(merged, weight.dtype)

    def factors(self, component: str, model: nn.Module) -> dict[str, LoraFactors]:
        """Those of a plain LoRA, shaped as peft has them on `model`."""
        found = {}
        for path, layer in self.layers[component].items():
            shape = model.get_submodule(path).get_parameter("weight").shape
            down, up = (self._checked(layer.tensors[x].float(), path) for x in ("down", "up"))
            up = up.reshape(*up.shape[:2], *[1] * (len(shape) - 2))
            found[path] = LoraFactors(down.reshape(-1, *shape[1:]), up, layer.scale * len(down))
        return found

    def _checked(self, tensor: Tensor, path: str) -> Tensor:
        if not tensor.isfinite().all():
            raise ToolkitError(f"{self.path} has non-finite values in its layer {path}.")
        return tensor

    def add_to(self, pipeline: Any, adapter: str) -> None:
        """A plain LoRA becomes an adapter, which can be scaled or removed. Any other is merged."""
        for component in self.layers:
            model = getattr(pipeline, component)
            if self.variant:
                self.merge_into(model, component)
                continue
            factors = self.factors(component, model)
            config, weights = _peft_config(factors), {}
            for path, (down, up, _) in factors.items():
                weights[f"{path}.lora_A.weight"] = down.to(model.dtype, copy=True)
                weights[f"{path}.lora_B.weight"] = up.to(model.dtype, copy=True)
            options = {"adapter_name": adapter, "low_cpu_mem_usage": True}
            if component == self.family.component:
                model.load_lora_adapter(weights, prefix=None, metadata=config, **options)
            else:
                config = LoraConfig(**config)
                model.load_adapter(adapter_state_dict=weights, peft_config=config, **options)


def _applied(layer: LoraLayer, module: nn.Module) -> dict[str, Tensor]:
    parameters = {name: x.float() for name, x in module.named_parameters(recurse=False)}
    return layer.to(parameters["weight"].device).applied(parameters)


def _is_same(first: LoraLayer, second: LoraLayer) -> bool:
    return first is second or (
        (first.scale, first.tensors.keys()) == (second.scale, second.tensors.keys())
        and all(torch.equal(x, second.tensors[name]) for name, x in first.tensors.items())
    )


def _peft_config(factors: dict[str, LoraFactors]) -> Any:
    ranks = {f"^{re.escape(path)}": len(x.down) for path, x in factors.items()}
    alphas = {f"^{re.escape(path)}": x.alpha for path, x in factors.items()}
    rank, alpha = mode(ranks.values()), mode(alphas.values())
    return {
        "target_modules": list(factors),
        "r": rank,
        "rank_pattern": {path: x for path, x in ranks.items() if x != rank},
        "lora_alpha": alpha,
        "alpha_pattern": {path: x for path, x in alphas.items() if x != alpha},
    }
