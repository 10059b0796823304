"""The forward pass of target and draft models, for prefill chunks and draft trees."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specpipe_kernels.tensors import Rows

from ..cache import Cache
from .stack import Stack
from .weights import Model

LOGIT_BLOCK_ROWS = 32


class DecoderOutput(NamedTuple):
    """Views of the decoder's buffers, valid until its next pass."""

    logits: Tensor  # [logit rows, vocab_size]
    hidden: Tensor  # [aux layers, rows, hidden_size]


class Decoder(Stack):
    """Runs a model over a cache, with up to `max_rows` rows per pass.

    It returns the auxiliary hidden states of `aux_layers`: index i is the input of layer i, and the layer count is
    the output of the last layer.
    """

    def __init__(
        self, model: Model, cache: Cache, max_rows: int, aux_layers: Sequence[int] = (), max_logit_rows: int = 0
    ) -> None:
        super().__init__(model.spec, model.layers, model.backend, cache, max_rows, model.final_norm)
        self.model, self.aux_layers, self._max_logit_rows = model, list(aux_layers), max_logit_rows or max_rows
        self._embedding_scale = float(torch.tensor(model.spec.embedding_scale).to(self.ops.dtype))

    def forward(self, rows: Rows, logit_rows: Tensor | None = None) -> DecoderOutput:
        """Compute logits for the ascending `logit_rows`, or for every row."""
        return self.workspace.run_pass(self._run_model, *rows, *() if logit_rows is None else (logit_rows,))

    def forward_keeping_hidden(self, rows: Rows, logit_rows: Tensor) -> DecoderOutput:
        """As `forward`. Until the next pass, `iterate_logits` can compute the logits of any row."""
        return self.workspace.run_pass(self._run_keeping_hidden, *rows, logit_rows)

    def iterate_logits(self, rows: range) -> Iterator[Tensor]:
        """Yield the logits of `rows` in blocks, each valid until the next. The pass's own output stays valid."""
        for block in torch.arange(rows.start, rows.stop, dtype=torch.int32).split(LOGIT_BLOCK_ROWS) if rows else ():
            yield self.workspace.run_pass(self._run_lm_head, block)

    def _run_lm_head(self, row_indexes: Tensor) -> Tensor:
        model, workspace = self.model, self.workspace
        hidden = workspace.get_buffer("hidden", workspace.max_rows, self.spec.hidden_size)
        logits = workspace.get_buffer("logit_block", len(row_indexes), self.spec.vocab_size, max_rows=LOGIT_BLOCK_ROWS)
        selected = workspace.select_rows(hidden, row_indexes, "selected_hidden")
        model.linear_method.multiply_matrix(model.backend, selected, model.lm_head, logits, model.final_norm)
        return logits

    def _run_keeping_hidden(self, *inputs: Tensor) -> DecoderOutput:
        return self._run_model(*inputs, keeps_hidden=True)

    def _run_model(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        mask: Tensor,
        logit_rows: Tensor | None = None,
        *,
        keeps_hidden: bool = False,
    ) -> DecoderOutput:
        model, ops, workspace, rows = self.model, self.ops, self.workspace, Rows(tokens, positions, slots, mask)
        shape, layer_count, aux_layers = (len(tokens), self.spec.hidden_size), self.spec.layer_count, self.aux_layers
        hidden = workspace.get_buffer("hidden", *shape)
        aux_hidden = workspace.get_buffer("aux_hidden", *shape, len(aux_layers)).view(len(aux_layers), *shape)
        ops.embed(model.embedding, tokens, hidden, self._embedding_scale)
        if model.position_embedding:
            ops.embed(model.position_embedding, positions, hidden, accumulate=True)
        # The last layer's MLP runs only on `logit_rows`, unless its output is an auxiliary hidden state.
        last_output_rows = None if keeps_hidden or layer_count in aux_layers else logit_rows
        for index in range(layer_count + 1):
            if index in aux_layers:
                workspace.copy_rows(hidden, aux_hidden[aux_layers.index(index)])
            if index < layer_count:
                hidden = self.run_layer(index, hidden, rows, last_output_rows if index == layer_count - 1 else None)
        logit_count = len(tokens if logit_rows is None else logit_rows)
        logits = workspace.get_buffer("logits", logit_count, self.spec.vocab_size, max_rows=self._max_logit_rows)
        if len(logits):
            if logit_rows is not None and len(logit_rows) < len(hidden):
                hidden = workspace.select_rows(hidden, logit_rows, "selected_hidden")
            model.linear_method.multiply_matrix(model.backend, hidden, model.lm_head, logits, model.final_norm)
        return DecoderOutput(logits, aux_hidden)
