"""Weight-sharing copies: modules of their own around the same weights.

The original stays the one that is saved, offloaded or given LoRAs. Such copies also let one set of
frozen weights serve as teacher, student and critic, with nothing to switch.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn


def shallow_copy(module: nn.Module, convert: Callable[[nn.Parameter], nn.Parameter]) -> Any:
    """One module, with containers of its own. Its children are still the original's."""
    own = copy.copy(module)
    vars(own).update(
        {k: copy.copy(v) for k, v in vars(module).items() if type(v) in (dict, OrderedDict)}
    )
    own._parameters = {k: p if p is None else convert(p) for k, p in module._parameters.items()}
    return own


def frozen_copy(module: nn.Module) -> Any:
    """It follows every update of the weights, and passes no gradient to them."""
    own = shallow_copy(module, lambda x: nn.Parameter(x.detach(), False) if x.requires_grad else x)
    own._modules = {k: x if x is None else frozen_copy(x) for k, x in module._modules.items()}
    return own
