"""A LoRA file as kohya, LyCORIS, ComfyUI, peft or any release of diffusers saves it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor

from lcm_toolkit.console import say
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import parse_json, read_json
from lcm_toolkit.loaders.lora_layer import PARTS, LoraLayer
from lcm_toolkit.loaders.weights import open_safetensors

PICKLES = (".bin", ".pt", ".pth", ".ckpt")
# The ends of keys, by the part of a layer that they name.
ENDINGS = {
    "down": r"(?:\.lora_down|\.lora_A(?:\.\w+)?|(?:[._]lora|\.lora_linear_layer)\.down)\.weight",
    "up": r"(?:\.lora_up|\.lora_B(?:\.\w+)?|(?:[._]lora|\.lora_linear_layer)\.up)\.weight",
    "mid": r"\.lora_mid\.weight",
    "up_bias": r"\.lora_B(?:\.\w+)?\.bias",
    "magnitude": r"\.lora_magnitude_vector(?:\.\w+)*",
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm)",
}
ENDINGS |= {part: rf"\.{part}" for part in {"alpha", *PARTS} - ENDINGS.keys()}
KEY = re.compile("(?:" + "|".join(f"(?P<{k}>{x})" for k, x in ENDINGS.items()) + ")$")
UNSUPPORTED = {
    r"\.oft_": "an OFT",
    r"\.[ab][12]\.weight$": "a GLoRA",
    r"\.(on_input|ia3_l)$": "an IA3",
    r"^lora_controlnet$": "a Control-LoRA",
    r"^(bundle_emb\.|emb_params$|string_to_param|clip_[lg]$)": "a textual inversion",
}
PEFT_PREFIX = "base_model.model."


def holds_adapter(keys: Iterable[str]) -> bool:
    return any(KEY.search(key) or _unsupported(key) for key in keys)


def variant_among(keys: Iterable[str]) -> str | None:
    names = {"dora_scale": "DoRA", "magnitude": "DoRA", "hada_w1_a": "LoHa"}
    names |= {"lokr_w1": "LoKr", "lokr_w1_a": "LoKr", "mid": "Tucker LoCon"}
    parts = (match.lastgroup for match in map(KEY.search, keys) if match)
    return next((names[part] for part in parts if part in names), None)


def _unsupported(key: str) -> str | None:
    return next((name for pattern, name in UNSUPPORTED.items() if re.search(pattern, key)), None)


class LoraFile:
    """Every tensor belongs to one of its `layers`, or the file is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        tensors, self.header = self._read()
        if not holds_adapter(tensors):
            raise ToolkitError(f"{path} is not a LoRA.")
        self._is_wrapped = any(PEFT_PREFIX in key for key in tensors)
        grouped: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in sorted(tensors.items(), key=lambda item: not _unsupported(item[0])):
            if kind := _unsupported(key):
                raise ToolkitError(
                    f"{path} holds {kind}; LoRA, LoCon, DoRA, LoHa and LoKr are supported."
                )
            if not (match := KEY.search(key)):
                raise ToolkitError(f"{path} holds {key}, which is no part of a LoRA layer.")
            name, part = key[: match.start()].replace(PEFT_PREFIX, ""), str(match.lastgroup)
            if grouped[name].setdefault(part, tensor) is not tensor:
                raise ToolkitError(f"{path} holds several adapters for {name}; save one alone.")
        self.layers = {name: self._layer(name, parts) for name, parts in grouped.items()}

    def _read(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        if self.path.suffix.lower() not in PICKLES:
            with open_safetensors(self.path) as file:
                return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
        try:
            stored = torch.load(self.path, "cpu", weights_only=True)
        except (UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
            raise ToolkitError(f"{self.path} is not a file of plain tensors.") from error
        is_flat = isinstance(stored, dict) and all(map(torch.is_tensor, stored.values()))
        return stored if is_flat else {}, {}

    def _layer(self, name: str, parts: dict[str, Tensor]) -> LoraLayer:
        alpha, layer = parts.pop("alpha", None), LoraLayer(parts)
        if layer.variant is None or not all(x.ndim and x.numel() for x in parts.values()):
            raise ToolkitError(f"{self.path} lacks some of the tensors of its layer {name}.")
        try:
            if alpha is None:
                return replace(layer, scale=self._configured_scale(name, layer.rank))
            # kohya and LyCORIS read an alpha of 0 as the rank.
            return replace(layer, scale=float(alpha) / layer.rank if alpha and layer.rank else 1)
        except (TypeError, ValueError, RuntimeError, AttributeError, ArithmeticError) as error:
            raise ToolkitError(f"{self.path} has no usable alpha for its layer {name}.") from error

    @cached_property
    def config_file(self) -> Path | None:
        """peft's. diffusers' LCM scripts save a second copy of the weights one folder below it."""
        folders = self.path.absolute().parents[: 1 + self.path.parent.name.endswith("_lora")]
        files = (folder / "adapter_config.json" for folder in folders)
        is_peft = self._is_wrapped or self.path.stem == "adapter_model"
        return next(filter(Path.is_file, files), None) if is_peft else None

    @cached_property
    def _configs(self) -> dict[str, dict[str, Any]]:
        """peft's settings, by the prefix of the layers that they are for."""
        configs: dict[str, dict[str, Any]] = defaultdict(dict)
        stated = parse_json(self.header.get("lora_adapter_metadata", "{}"), self.path)
        for key, value in stated.items():
            prefix, dot, name = key.rpartition(".")
            configs[prefix + dot][name] = value
        if not configs and self.config_file:
            return {"": read_json(self.config_file)}
        if not configs and self._is_wrapped:
            say(f"{self.path.name} has no adapter_config.json; assuming that alpha is the rank.")
        return configs

    def _configured_scale(self, name: str, rank: int | None) -> float:
        prefix = max(filter(name.startswith, self._configs), key=len, default=None)
        if prefix is None:
            return 1.0
        config, path = self._configs[prefix], name.removeprefix(prefix)

        def setting(patterns: str, usual: Any) -> Any:
            values = config.get(patterns) or {}
            return values.get(get_pattern_key(values.keys(), path), usual)

        rank = rank or setting("rank_pattern", config.get("r"))
        alpha = setting("alpha_pattern", config.get("lora_alpha", config.get("alpha", rank)))
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
