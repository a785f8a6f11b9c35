"""Whether a twin can stand for a network, and whether the network has changed since."""

import copy
from collections.abc import Collection
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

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
# For each storage, how often it has been found written to.
_WRITES: WeakKeyDictionary[torch.UntypedStorage, list[int]] = WeakKeyDictionary()
# Unlike `data_ptr`, it does not count as a write.
storage_address = torch._C._data_address  # type: ignore[attr-defined]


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
    is_plain = all(type(x) is nn.Parameter and not x.is_meta for x in weights.values())
    return is_plain and len(devices) == len(dtypes) == 1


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
            weight.data = weight.data.clone()


class _WeightWatch:
    """Notices any edit of a weight, even one through `.data`, which has no version counter.

    A copy-on-write storage loses that mark at its first write, so an untouched weight is never
    read. Some reads lose the mark too, so a checksum has the last word.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.checksum = weight.detach(), _checksum(weight)
        self._writes = _WRITES.setdefault(weight.untyped_storage(), [0])
        self._seen = self._count_writes()

    def _count_writes(self) -> int:
        """The count is shared, because marking the storage again hides a write from the others."""
        if not torch._C._is_cow_tensor(self.weight):
            self._writes[0] += 1
            if self.weight.untyped_storage().resizable():  # not, if NumPy can write to it
                torch._lazy_clone(self.weight)
        return self._writes[0]

    def changed(self) -> bool:
        if self._count_writes() == self._seen:
            return False
        is_same = torch.equal(_checksum(self.weight), self.checksum)
        self._seen = self._count_writes()
        return not is_same


@torch.no_grad()
def _checksum(weight: Tensor) -> Tensor:
    """Each row's product with a vector of irregular numbers."""
    rows = weight.reshape(len(weight), -1).float()
    return (rows @ torch.arange(1, rows.shape[1] + 1, device=rows.device).sin()).nan_to_num()


class Watch:
    """Notices a change to a network, in well under a millisecond per thousand layers.

    A twin follows edits to the weights that it shares. `copied` are the addresses of the others.
    """

    def __init__(self, network: nn.Module, copied: Collection[int]) -> None:
        self._modules, self._parameters = list(network.modules()), list(network.parameters())
        self._kinds: list[Any] = list({*map(type, self._modules)})
        self._live: list[Any] = [vars(module) for module in self._modules]
        self._live += [
            value
            for module in self._modules
            for name, value in vars(module).items()
            if isinstance(value, dict | list) and (name in CONTAINERS or name[0] != "_")
        ]
        self._live += [vars(x.config) for x in self._modules if "_internal_dict" in vars(x)]
        self._then, self._stamps = list(map(copy.copy, self._live)), self._stamp()
        self._weights = [_WeightWatch(x) for x in self._parameters if storage_address(x) in copied]

    def _stamp(self) -> list[Any]:
        return [
            *map(storage_address, self._parameters),
            *map(type, self._modules),
            *(kind.forward for kind in self._kinds),
        ]

    def changed(self) -> bool:
        try:
            if self._live != self._then:
                return True
        except RuntimeError:  # comparing a replaced tensor with its predecessor
            return True
        return self._stamp() != self._stamps or any(map(_WeightWatch.changed, self._weights))
