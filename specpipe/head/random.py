"""`drafter.path=random:<method>`: random weights in the shapes of a published head."""

import torch
from torch import Tensor

from ..core.errors import UserError
from ..core.model_spec import ModelSpec
from ..model.loader.random import RANDOM_PREFIX, make_random_tensor
from .spec import HeadCheckpoint, HeadSpec
from .table import HEAD_CLASSES

LOGIT_SCALE = 8.0  # with a flat distribution, no tree would grow deep


class RandomHead(HeadCheckpoint):
    def read_tensor(self, name: str, *shape: int) -> Tensor:
        if name == "d2t":
            return torch.zeros(shape, dtype=torch.int64)
        return make_random_tensor(name, *shape) * (LOGIT_SCALE if name.startswith("lm_head") else 1)


def create_random_specs(target: ModelSpec) -> dict[str, HeadSpec]:
    """Return the specs by `drafter.path`."""
    specs = {
        RANDOM_PREFIX + method: head_class.create_random_spec(target) for method, head_class in HEAD_CLASSES.items()
    }
    return {path: spec for path, spec in specs.items() if spec}


def create_random_head(path: str, target: ModelSpec) -> HeadCheckpoint:
    specs = create_random_specs(target)
    if path not in specs:
        raise UserError(f"drafter.path={path}: the random heads are {', '.join(specs)}")
    return RandomHead(f"drafter.path={path}", specs[path], {})
