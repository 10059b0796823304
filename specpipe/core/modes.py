"""The six speculative-decoding modes of TensorRT-LLM, with their bit values and predicates."""

from enum import IntFlag


class Mode(IntFlag):
    NONE = 1
    DRAFT_TOKENS_EXTERNAL = 2
    MEDUSA = 4
    LOOKAHEAD_DECODING = 8
    EXPLICIT_DRAFT_TOKENS = 16
    EAGLE = 32

    @property
    def label(self) -> str:
        return str(self.name).title().replace("_", "")

    @property
    def predicates(self) -> dict[str, bool]:
        return {name: bool(self & modes) for name, modes in PREDICATES.items()}

    def describe(self) -> dict[str, object]:
        return {"name": self.label, "value": int(self), "predicates": self.predicates}


_POSITION_ID_MODES = Mode.LOOKAHEAD_DECODING | Mode.EXPLICIT_DRAFT_TOKENS
_TREE_MODES = _POSITION_ID_MODES | Mode.MEDUSA | Mode.EAGLE

PREDICATES = {
    "updatesPositionIds": _POSITION_ID_MODES,
    "requiresAttentionMask": _TREE_MODES,
    "predictsDraftTokens": _TREE_MODES,
    "needsKVCacheRewind": _TREE_MODES,
    "variableDraftLength": _POSITION_ID_MODES | Mode.EAGLE | Mode.DRAFT_TOKENS_EXTERNAL,
    "hasDraftLogits": Mode.MEDUSA,
    "needsDecoderPrologue": _POSITION_ID_MODES | Mode.EAGLE,
}
