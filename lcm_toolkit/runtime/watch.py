"""Whether a rewritten copy can stand for a network, and whether the network has changed since."""

import copy
from collections.abc import Collection
from functools import cache
from itertools import filterfalse
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

LIBRARIES = ("torch.nn.modules.", "diffusers.models.", "peft.tuners.lora.", "transformers.")
# Private containers that are edited in place as layers, hooks or peft's adapters come and go.
CONTAINERS = {
    *("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"),
    "_active_adapter",
}
# Modules that only hold others, and never run.
HOLDERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList)
# Unlike `data_ptr`, it does not count as a write.
storage_address = torch._C._data_address  # type: ignore[attr-defined]
_is_marked = torch._C._is_cow_tensor


def has_overrides(instance: Any) -> bool:
    """Whether one of its methods has been replaced on the instance."""
    kind: Any = type(instance)
    return not _method_names(kind).isdisjoint(vars(instance))


@cache
def _method_names(kind: type) -> frozenset[str]:
    return frozenset(name for cls in kind.__mro__ for name, x in vars(cls).items() if callable(x))


def has_global_effects(device: torch.device) -> bool:
    """Whether the caller has changed what every module computes."""
    hooks = module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks
    return bool(hooks) or (device.type != "meta" and torch.is_autocast_enabled(device.type))


def is_understood(network: nn.Module) -> bool:
    """Whether it is the libraries' own code on plain weights, in one type and on one device.

    Hooks, offloading, quantisation, compilation and custom layers or processors all fail this.
    """
    if not all(map(_is_stock, network.modules())):
        return False
    weights = dict(network.named_parameters())
    devices = {weight.device for weight in weights.values()}
    dtypes = {weight.dtype for name, weight in weights.items() if ".lora_" not in name}
    is_plain = has_plain_weights(network) and not any(x.is_meta for x in weights.values())
    return is_plain and len(devices) == len(dtypes) == 1


def has_plain_weights(network: nn.Module) -> bool:
    """Quantised weights are tensor subclasses, integers or 8-bit floats."""
    return all(
        type(x) is nn.Parameter and x.is_floating_point() and x.itemsize > 1
        for x in network.parameters()
    )


def _is_stock(module: Any) -> bool:
    kind, hooks = (
        type(module),
        (*module._forward_hooks.values(), *module._forward_pre_hooks.values()),
    )
    return (
        all(_module_of(code).startswith(LIBRARIES) for code in (kind, kind.forward))
        # transformers gathers hidden states through hooks of its own.
        and all(_module_of(hook).startswith("transformers.") for hook in hooks)
        and not has_overrides(module)
        and module._compiled_call_impl is None
        and not (isinstance(module, nn.Dropout) and module.training and module.p)
        and (not isinstance(module, Attention) or type(module.processor) is AttnProcessor2_0)
    )


def _module_of(code: Any) -> str:
    return getattr(code, "__module__", None) or ""


def make_watchable(network: nn.Module) -> None:
    """Move weights that lie in a file's buffer into torch's own memory, where writes show."""
    for weight in network.parameters():
        if not (weight.untyped_storage().resizable() or weight.is_inference()):
            try:
                torch._lazy_clone(weight)
                weight.data_ptr()  # torch's own, but shared with NumPy: it must stay, unmarked
            except RuntimeError:
                weight.data = weight.data.clone()


class _WeightWatch:
    """Notices any edit of the weights, even one through `.data`, which has no version counter.

    A copy-on-write storage loses that mark at its first write, so an untouched weight is never
    read. Some reads lose the mark too, so a checksum has the last word.
    """

    # Of all watches: marking a storage again hides a write from the others.
    markings = 0

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = [weight.detach() for weight in weights]
        self._checksums = list(map(_checksum, self._weights))
        self._mark()

    def _mark(self) -> None:
        for weight in filterfalse(_is_marked, self._weights):
            if weight.untyped_storage().resizable():  # not, if NumPy can write to it
                torch._lazy_clone(weight)
                _WeightWatch.markings += 1
        self._seen = _WeightWatch.markings

    def changed(self) -> bool:
        trusts_marks = self._seen == _WeightWatch.markings
        if trusts_marks and all(map(_is_marked, self._weights)):
            return False
        for weight, checksum in zip(self._weights, self._checksums, strict=True):
            if not (
                (trusts_marks and _is_marked(weight)) or torch.equal(_checksum(weight), checksum)
            ):
                return True
        self._mark()
        return False


@torch.no_grad()
def _checksum(weight: Tensor) -> Tensor:
    """Each row's product with a vector of irregular numbers."""
    rows = weight.reshape(len(weight), -1).float()
    return (rows @ torch.arange(1, rows.shape[1] + 1, device=rows.device).sin()).nan_to_num()


class Watch:
    """Notices a change to a network, in well under a millisecond per thousand layers.

    A copy follows edits to the weights that it shares. `copied` are the others' addresses.
    """

    def __init__(self, network: nn.Module, copied: Collection[int]) -> None:
        modules = list(network.modules())
        self._layers = [module for module in modules if not isinstance(module, HOLDERS)]
        self._kinds: list[Any] = list({*map(type, self._layers)})
        self._parameters = list(network.parameters())
        containers = [x._modules for x in modules if isinstance(x, HOLDERS)] + [
            value
            for layer in self._layers
            for name, value in vars(layer).items()
            if isinstance(value, dict | list) and (name in CONTAINERS or name[0] != "_")
        ]
        configs = [vars(x.config) for x in self._layers if "_internal_dict" in vars(x)]
        self._empty = list(filterfalse(None, containers))
        self._live = [*map(vars, self._layers), *filter(None, containers), *configs]
        self._then, self._stamps = list(map(copy.copy, self._live)), self._stamp()
        self._weights = _WeightWatch([x for x in self._parameters if storage_address(x) in copied])

    def _stamp(self) -> list[Any]:
        return [
            *map(storage_address, self._parameters),
            *map(type, self._layers),
            *(kind.forward for kind in self._kinds),
        ]

    def changed(self) -> bool:
        try:
            if any(self._empty) or self._live != self._then:
                return True
        except RuntimeError:  # comparing a replaced tensor with its predecessor
            return True
        return self._stamp() != self._stamps or self._weights.changed()
