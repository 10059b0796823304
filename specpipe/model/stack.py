"""A model's layers, bound to a cache and a workspace. The decoder is one, and draft heads with attention have one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specpipe_kernels import Backend
from specpipe_kernels.tensors import Norm, Rows, count_mask_words

from ..cache import Cache, Prefix
from ..core.model_spec import ModelSpec
from .layers.base import LayerResources
from .layers.decoder_layer import DecoderLayer
from .workspace import Workspace


class Stack:
    def __init__(
        self,
        spec: ModelSpec,
        layers: Sequence[DecoderLayer],
        backend: Backend,
        cache: Cache,
        max_rows: int,
        final_norm: Norm | None = None,
    ) -> None:
        self.spec, self.layers, self.cache, self.ops = spec, layers, cache, backend.model
        self.workspace = Workspace(backend, max_rows)
        self._next_norms = [*(layer.input_norm for layer in layers[1:]), final_norm]
        self._rope_offsets = torch.zeros(cache.slot_count, dtype=torch.int32, device=backend.device)
        self._empty_prefixes: dict[int, Prefix] = {}  # for each slot that has a sequence: its key without tokens
        rope_tables = {
            rope: rope.build_table(cache.capacity).to(backend.device, self.ops.activation_dtype) for rope in spec.ropes
        }
        self._states = [
            layer.mixer.bind_state(LayerResources(*cache.get_layer_state(index), rope_tables, self._rope_offsets))
            for index, layer in enumerate(layers)
        ]

    def create_prefix(self, namespace: str, text: list[int], length: int) -> Prefix:
        """Return the prefix cache key of the first `length` tokens of `text`."""
        return Prefix(namespace, self.spec.uses_long_rope(len(text)), text[:length])

    def start_sequence(self, slot: int, prefix: Prefix) -> int:
        """Assign `slot` to a new sequence. Return the number of tokens of `prefix` that the cache restored."""
        self._rope_offsets[slot] = self.cache.capacity * bool(prefix.is_long and self.spec.long_rope_threshold)
        self._empty_prefixes[slot] = prefix._replace(tokens=[])
        return self.cache.start_sequence(slot, prefix)

    def save_prefix(self, slot: int, tokens: list[int]) -> None:
        """Add the state of `slot`, which has run exactly `tokens`, to the prefix cache."""
        self.cache.save_prefix(slot, self._empty_prefixes[slot]._replace(tokens=tokens))

    def release_sequence(self, slot: int, tokens: list[int]) -> None:
        if slot in self._empty_prefixes:
            self.cache.release_sequence(slot, self._empty_prefixes.pop(slot)._replace(tokens=tokens))

    def reset_cache(self) -> None:
        self._empty_prefixes.clear()
        self.cache.reset_cache()

    def build_prefill_rows(self, slot: int, start: int, tokens: Tensor) -> Rows:
        """Return rows that write `tokens` to the committed state of `slot`, from position `start`."""
        positions = torch.arange(start, start + len(tokens), dtype=torch.int32, device=tokens.device)
        mask = positions.new_zeros(len(tokens), count_mask_words(self.cache.scratch_rows))
        return Rows(tokens, positions, torch.full_like(positions, slot), mask)

    def update_layer_state(self, index: int, x: Tensor, norm: Norm | None, rows: Rows) -> Tensor:
        """Run `Mixer.update_state` of layer `index`, and return the mixer's output buffer."""
        return self.layers[index].mixer.update_state(self.workspace, self._states[index], x, norm, rows)

    def compute_mixer_output(self, index: int, mixer_output: Tensor, rows: Rows) -> None:
        self.layers[index].mixer.compute_output(self.workspace, self._states[index], rows, mixer_output)

    def finish_layer(self, index: int, mixer_output: Tensor, hidden: Tensor) -> None:
        self.layers[index].add_outputs(self.workspace, mixer_output, hidden, self._next_norms[index])

    def run_layer(
        self,
        index: int,
        hidden: Tensor,
        rows: Rows,
        output_rows: Tensor | None = None,
        mixer_input: Tensor | None = None,
    ) -> Tensor:
        """Return the residual stream after layer `index`, for the ascending `output_rows` or for every row.

        The mixer reads `mixer_input` if it is given, and otherwise `hidden` after the layer's input norm.
        """
        x, norm = (hidden, self.layers[index].input_norm) if mixer_input is None else (mixer_input, None)
        mixer_output = self.update_layer_state(index, x, norm, rows)
        if output_rows is not None and not len(output_rows):
            return hidden[:0]
        self.compute_mixer_output(index, mixer_output, rows)
        if output_rows is not None and len(output_rows) < len(hidden):
            hidden = self.workspace.select_rows(hidden, output_rows, "selected_hidden")
            mixer_output = self.workspace.select_rows(mixer_output, output_rows, "selected_mixer_output")
        self.finish_layer(index, mixer_output, hidden)
        return hidden
