"""User callables: `function(logits, prompt, output)` modifies one row in place, or returns a new one."""

import torch
from torch import Tensor

from ..core.tokenized_request import TokenizedRequest
from .nodes import NodeContext
from .processors import Processor


class CustomProcessor(Processor):
    """Runs the callable named `name` or, if that is "custom", every callable that `logits.order` does not list."""

    needs_host = True

    def start_request(self, slot: int, request: TokenizedRequest) -> None:
        pass

    def process_rows(self, logits: Tensor, nodes: NodeContext) -> None:
        for row, (slot, path) in zip(logits, nodes.paths, strict=True):
            request = self.batch.requests[slot]
            for name, function in request.logits.custom.items():
                if self.name == (name if name in request.logits.order else "custom"):
                    try:
                        new_row = function(
                            row, list(request.prompt), [*self.batch.texts[slot][len(request.prompt) :], *path]
                        )
                        if new_row is not None:
                            row.copy_(torch.as_tensor(new_row).reshape(row.shape))
                    except Exception as error:  # fails only this request, and only if the node is accepted
                        self.batch.failures[slot, path] = f"logits.custom.{name} raised {error!r}"
                        row.fill_(torch.nan)
                        break
