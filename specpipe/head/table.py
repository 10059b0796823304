"""The table of head kinds. A new kind is a `DraftHead` subclass, a row here, and its files in conf/."""

from typing import TYPE_CHECKING, Literal

from ..core.errors import UserError
from .base import DraftHead
from .dflash import DFlash
from .eagle import Eagle
from .medusa import Medusa
from .redrafter import ReDrafter
from .spec import HeadSpec

# By `drafter.method`. If several rows match a published checkpoint, the last one is used.
HEAD_CLASSES: dict[str, type[DraftHead]] = {
    "medusa": Medusa,
    "redrafter": ReDrafter,
    "eagle": Eagle,
    "dflash": DFlash,
}

if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[*HEAD_CLASSES]


def get_head_class(spec: HeadSpec) -> type[DraftHead]:
    kinds = {kind: head_class for head_class in HEAD_CLASSES.values() for kind in head_class.kinds}
    if spec.kind not in kinds:
        raise UserError(f"the head kind {spec.kind!r} is not one of {', '.join(kinds)}")
    return kinds[spec.kind]
