"""The base class of draft heads: weight loading, the ring buffer of target features, and top-k selection."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specpipe_kernels.memory import allocate_lazy_zeros
from specpipe_kernels.tensors import NO_EPILOGUE, NO_TOKEN, Activation, Epilogue, Matrix, Norm, Path, Ranked, Tree

from ..cache import CachePlan
from ..core.batch import round_up_to_bucket
from ..core.draft import TargetOutput
from ..core.errors import UserError
from ..core.model_spec import ModelSpec
from ..core.modes import Mode
from ..model.batch import Batch
from ..model.info import ModelInfo
from ..model.loader.packed_cache import PackedCache, hash_tensor
from ..model.loader.weight_loader import WeightLoader
from ..model.memory import INDEX_BYTES, get_activation_bytes
from ..model.quantization import UNQUANTIZED, LinearMethod
from ..model.workspace import Workspace
from .spec import Config, HeadCheckpoint, HeadSpec


class LevelNodes(NamedTuple):
    """The nodes of a tree level that a head runs, one per row."""

    slots: Tensor
    nodes: Tensor
    output_indexes: Tensor  # into the level's [slot_count * level width] candidates
    is_padded: bool = False  # whether the last slot may be repeated


@lru_cache(maxsize=512)
def _create_level_nodes(pairs: tuple[tuple[int, int], ...], start: int, stop: int, device: torch.device) -> LevelNodes:
    rows = [(slot, node, slot * (stop - start) + node - start) for slot, node in pairs]
    slots, nodes, output_indexes = torch.tensor(rows, dtype=torch.int32, device=device).T.contiguous()
    return LevelNodes(slots, nodes, output_indexes)


def _hash_head_inputs(head: HeadCheckpoint, target: ModelInfo) -> list[object]:
    """Return all that the packed matrices depend on. A head without an output matrix uses rows of the target's."""
    target_output_hash = None if head.spec.output else hash_tensor(target.read_vocab_matrix(target.output_name))
    tensor_hashes = sorted((name, hash_tensor(tensor)) for name, tensor in head.tensors.items())
    layer_spec = head.spec.transformer and head.layer_spec
    return [repr(head.spec), repr(layer_spec), repr(target.spec), tensor_hashes, target_output_hash]


class DraftHead(ABC):
    """A head's weights on a back end, with its state for a batch.

    The class methods describe the kind and need no weights. The life cycle is that of a `Drafter`, but the
    probabilities that `offer` returns are not calibrated.
    """

    kinds: tuple[str, ...]  # the values of `HeadSpec.kind`
    mode = Mode.EXPLICIT_DRAFT_TOKENS
    speculators_type: str | None = None  # its `speculators_model_type`, if that format is supported
    can_run_ahead = True  # as `Drafter.can_run_ahead`
    max_backlog = 1  # the positions that the feature ring keeps, beyond those of one round
    accepts_full_output = False  # whether a checkpoint with a token map may store every row of the output matrix

    @classmethod
    @abstractmethod
    def matches_checkpoint(cls, config: Config, tensors: dict[str, Tensor]) -> bool:
        """Return whether a published checkpoint is of this kind."""

    @classmethod
    @abstractmethod
    def parse_checkpoint(cls, config: Config, tensors: dict[str, Tensor], target: ModelInfo) -> Config:
        """Return the `HeadSpec` fields of a published checkpoint."""

    @classmethod
    def create_random_spec(cls, target: ModelSpec) -> HeadSpec | None:
        """Return the spec of `drafter.path=random:<method>`, if the kind has one."""
        return None

    @classmethod
    def get_required_width(cls, head: HeadCheckpoint, target: ModelSpec) -> int | None:
        """Return the target's hidden size if the head reads its features without a projection."""
        return None

    @classmethod
    def validate_checkpoint(cls, head: HeadCheckpoint, target: ModelSpec) -> None:
        """Kernels do not check bounds, so every layer index, width and token id must be valid for `target`."""
        spec = head.spec
        if max(spec.taps) > target.layer_count:
            raise UserError(f"it reads layer {max(spec.taps)}, but the target has {target.layer_count} layers")
        if cls.get_required_width(head, target) not in (None, spec.width):
            raise UserError(f"its hidden size is {spec.width}, but the target's is {target.hidden_size}")
        if max(spec.mask_token + 1, spec.vocabulary) > target.vocab_size:
            raise UserError(f"it uses token ids outside the target's vocabulary of {target.vocab_size}")

    @classmethod
    def count_max_rows(cls, spec: HeadSpec, plan: CachePlan) -> int:
        """Return the row capacity of the activation buffers."""
        return cls.count_logit_rows(spec, plan)

    @classmethod
    def count_logit_rows(cls, spec: HeadSpec, plan: CachePlan) -> int:
        return plan.slot_count * plan.tree_limits.max_level_width

    @classmethod
    def count_state_nodes(cls, spec: HeadSpec, plan: CachePlan) -> int:
        """Return the number of leading tree nodes per slot that lie within the head's depth and can be expanded."""
        limits = plan.tree_limits
        return min(limits.expanded_nodes, 1 + (spec.depth - 1) * limits.max_level_width)

    @classmethod
    def count_ring_rows(cls, plan: CachePlan) -> int:
        return cls.max_backlog + plan.tree_limits.max_depth + 1

    @classmethod
    @abstractmethod
    def count_weight_bytes(cls, head: HeadCheckpoint, plan: CachePlan, weight_size: int) -> int:
        """Count the packed matrices. `weight_size` is the bytes per weight of those that may be quantized."""

    @classmethod
    @abstractmethod
    def count_activations(cls, head: HeadCheckpoint, plan: CachePlan) -> int:
        """Count the elements of the kind's own buffers and per-node state."""

    @classmethod
    def estimate_memory_bytes(cls, head: HeadCheckpoint, plan: CachePlan, linear_method: LinearMethod) -> int:
        """Return the size of all that an instance allocates."""
        spec, hidden_size = head.spec, plan.model.hidden_size
        ring_count = len(spec.aux_layers) * plan.slot_count * cls.count_ring_rows(plan) * hidden_size
        gather_count = cls.count_max_rows(spec, plan) * hidden_size
        logit_count = cls.count_logit_rows(spec, plan) * spec.vocabulary
        activation_count = ring_count + gather_count + logit_count + cls.count_activations(head, plan)
        weight_bytes = cls.count_weight_bytes(head, plan, linear_method.count_weight_bytes(1, plan.dtype))
        scale_bytes = linear_method.count_scale_bytes(weight_bytes // spec.width)
        token_map_bytes = INDEX_BYTES * spec.vocabulary
        return weight_bytes + scale_bytes + token_map_bytes + activation_count * get_activation_bytes(plan)

    def __init__(self, head: HeadCheckpoint, batch: Batch, linear_method: LinearMethod) -> None:
        self.spec, self.batch, self.ops = head.spec, batch, batch.backend.model
        self.ring_rows, self.max_rows = self.count_ring_rows(batch.plan), self.count_max_rows(self.spec, batch.plan)
        self.workspace = Workspace(batch.backend, self.max_rows)
        self.logits = self.allocate_activations(self.count_logit_rows(self.spec, batch.plan), self.spec.vocabulary)
        self.level_bytes = 0  # the size of the weights that one pass reads
        self._aux_layers, hidden_size = self.spec.aux_layers, batch.model.spec.hidden_size
        self._rings = self.allocate_activations(len(self._aux_layers), batch.slot_count, self.ring_rows, hidden_size)
        self._features = self._rings.flatten(1, 2)  # [aux layers, slot_count * ring_rows, hidden_size]
        self._slot_buffer = batch.allocate_integers(batch.slot_count)
        self._staged_slots: Tensor | None = None
        target = batch.model.model_info
        hash_inputs = None if target.checkpoint.is_random else lambda: _hash_head_inputs(head, target)
        packed_cache = PackedCache("head", batch.backend, linear_method, hash_inputs)
        self.reader = WeightLoader(head, target.spec, batch.backend, packed_cache, linear_method)
        self._shapes = {name: tensor.shape for name, tensor in head.tensors.items()}
        self._ids = self._read_token_map()
        self._outputs: dict[str | None, Matrix] = {}
        self.load_weights(head)
        self.reader.finish_reading()
        del self.reader

    @abstractmethod
    def load_weights(self, head: HeadCheckpoint) -> None:
        """Pack the weights from `self.reader`, and allocate the kind's state."""

    @abstractmethod
    def offer(self, tree: Tree, level: slice, depth: int, rank_count: int) -> Ranked:
        """As `Drafter.expand`, with the head's uncalibrated probabilities."""

    def allocate_activations(self, *shape: int) -> Tensor:
        return allocate_lazy_zeros(shape, self.ops.activation_dtype, self.batch.device)

    def load_matrix(
        self, name: str, outputs: int, inputs: int, biased: bool, epilogue: Epilogue = NO_EPILOGUE, exact: bool = False
    ) -> Matrix:
        """An `exact` matrix keeps the target's dtype and is never quantized."""
        reader = self.reader

        def pack_matrix() -> Matrix:
            bias = reader.read_tensor(f"{name}.bias", outputs) if biased else None
            weight = reader.read_tensor(f"{name}.weight", outputs, inputs)
            return (UNQUANTIZED if exact else reader.linear_method).pack_weight(reader.backend, weight, bias, epilogue)

        packed = reader.packed_cache.get_or_pack(pack_matrix)
        self.level_bytes += packed.data.nbytes
        return packed

    def load_norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.ops.convert_vector(self.reader.read_tensor(f"{name}.weight", size)), eps)

    def load_residual_blocks(self, head_index: int = 0) -> list[Matrix]:
        spec, template = self.spec, self.spec.block_name.replace("{k}", str(head_index))
        names = (template.replace("{j}", str(index)) for index in range(spec.blocks))
        return [self.load_matrix(name, spec.width, spec.width, spec.bias, Epilogue(Activation.SILU)) for name in names]

    def run_residual_blocks(self, blocks: list[Matrix], hidden: Tensor) -> None:
        for block in blocks:
            block_input = self.workspace.copy_rows(hidden, self.workspace.get_buffer("block", *hidden.shape))
            self.ops.linear(block_input, block, hidden, accumulate=True)

    def load_embedding(self) -> Matrix:
        """Return the head's own embedding if it has one, and otherwise the target's."""
        model, width = self.batch.model, self.spec.width
        if "embed_tokens.weight" in self.reader.unread_names or width != model.spec.hidden_size:
            return self.reader.pack_tensor("embed_tokens.weight", model.spec.vocab_size, width)
        return model.embedding

    def load_output_matrix(self, head_index: int = 0) -> Matrix:
        spec, target = self.spec, self.batch.model.model_info
        name = spec.output and f"{spec.output.replace('{k}', str(head_index))}.weight"

        def pack_rows() -> Matrix:
            if name:
                is_full = self.accepts_full_output and self._shapes.get(name) == (target.spec.vocab_size, spec.width)
                rows = self.reader.read_tensor(name, target.spec.vocab_size if is_full else spec.vocabulary, spec.width)
            else:
                rows = target.checkpoint.read_tensor(target.output_name, target.spec.vocab_size, spec.width)
            rows = rows if len(rows) == spec.vocabulary else rows[self._ids[:-1].cpu()]
            return self.reader.linear_method.pack_weight(self.batch.backend, rows)

        if name not in self._outputs:
            self._outputs[name] = self.reader.packed_cache.get_or_pack(pack_rows)
            self.level_bytes += self._outputs[name].data.nbytes
        return self._outputs[name]

    def _read_token_map(self) -> Tensor:
        """Return the target's token id for each of the head's, followed by NO_TOKEN."""
        reader, size, target_size = self.reader, self.spec.vocabulary, self.batch.model.spec.vocab_size
        ids, name = torch.arange(size), "token_map" if "token_map" in reader.unread_names else "d2t"
        if name in reader.unread_names or size < target_size:
            ids = reader.read_tensor(name, size) + ids * (name == "d2t")
        if ids.is_floating_point() or ids.min() < 0 or ids.max() >= target_size or len(ids.unique()) < size:
            raise UserError(f"{reader.checkpoint.label}: {name} must map to {size} distinct token ids of the target")
        if "t2d" in reader.unread_names:
            marked_ids = reader.read_tensor("t2d", target_size).nonzero()[:, 0]
            if not torch.equal(marked_ids, ids.sort().values):
                raise UserError(f"{reader.checkpoint.label}: t2d and d2t select different token ids")
        return torch.cat([ids, torch.tensor([NO_TOKEN])]).to(self.batch.device, torch.int32)

    def forget(self) -> None:  # noqa: B027
        """Drop the prefix cache entries."""

    def start(self, slot: int) -> int:
        """Return `Drafter.get_cached_length`. The position before the first round's root is always prefilled."""
        batch = self.batch
        starts_with_round = batch.count_generated_tokens(slot) > 0 or batch.requests[slot].draft_logits is not None
        return max(len(batch.texts[slot]) - 1 - starts_with_round, 0)

    def release(self, slot: int) -> None:  # noqa: B027
        """Free the state of `slot`."""

    def list_active_slots(self) -> list[int]:
        """Return the slots that the head drafts for."""
        return [slot for slot, text in enumerate(self.batch.texts) if len(text) > 1]

    def prepare(self, level_count: int | None) -> Hashable:
        """As `Drafter.prepare`."""
        slots, self._staged_slots = self.pad_to_bucket(self.list_active_slots()) if level_count else [], None
        if slots and self.batch.slot_count > 1:  # as data, so that other slots replay the same graph
            host_slots = torch.tensor(slots, dtype=torch.int32)
            self._staged_slots = self._slot_buffer[: len(slots)].copy_(host_slots, non_blocking=True)
        return len(slots)

    def pad_to_bucket(self, values: list[int]) -> list[int]:
        """`values` has an item for each active slot. A repeated slot only writes the same results again."""
        return values + values[-1:] * (round_up_to_bucket(len(values), 1, self.batch.slot_count) - len(values))

    def get_ring_index(self, slot: int, position: int) -> int:
        return slot * self.ring_rows + position % self.ring_rows

    def store_prompt_features(self, slot: int, positions: range, hidden: Tensor) -> None:
        """Write the features of the last `ring_rows` of `positions` to the ring."""
        ring_indexes = [self.get_ring_index(slot, position) for position in positions[-self.ring_rows :]]
        index = torch.tensor(ring_indexes, device=self.batch.device)
        self._features.index_copy_(1, index, hidden[:, -self.ring_rows :])

    def store_path_features(self, target_output: TargetOutput, path: Path) -> None:
        batch = self.batch
        batch.backend.tree.commit_hidden_states(
            batch.sequences, target_output.layout.starts, path, target_output.hidden, self._rings
        )

    def get_root_ring_indexes(self, slots: Tensor) -> Tensor:
        """Return the ring indexes of the features from which the target sampled each slot's root."""
        return slots * self.ring_rows + (self.batch.sequences.lengths[slots] - 2) % self.ring_rows

    def gather_features(self, aux_index: int, ring_indexes: Tensor, out: Tensor, norm: Norm | None = None) -> None:
        """Copy the features of layer `spec.taps[aux_index]` to `out`."""
        model, layer = self.batch.model, self.spec.taps[aux_index]
        features = self._features[self._aux_layers.index(layer)]
        norms = list(filter(None, (model.final_norm if layer == model.spec.layer_count else None, norm)))
        if not norms:
            return self.ops.select_rows(features, ring_indexes, out)
        features = self.workspace.select_rows(features, ring_indexes, "feature")
        if norms[1:]:
            self.ops.normalize(
                features, norms[0], features := self.workspace.get_buffer("normed_feature", *features.shape)
            )
        self.ops.normalize(features, norms[-1], out)

    def get_level_nodes(self, tree: Tree, level: slice) -> LevelNodes | None:
        """Unused nodes are skipped if `tree` is in host memory, where reading it needs no synchronization."""
        if self._staged_slots is not None:
            width, slots = level.stop - level.start, self._staged_slots
            offsets = torch.arange(width, dtype=torch.int32, device=slots.device).repeat(len(slots))
            slots = slots[:, None].repeat(1, width).flatten()
            return LevelNodes(slots, level.start + offsets, slots * width + offsets, is_padded=True)
        pairs = [(slot, node) for slot in self.list_active_slots() for node in range(level.start, level.stop)]
        if self.batch.backend.is_host_memory and len(pairs) > 1:
            tokens = tree.tokens[:, level].tolist()
            pairs = [(slot, node) for slot, node in pairs if tokens[slot][node - level.start] != NO_TOKEN]
        arguments = tuple(pairs), level.start, level.stop, self.batch.device
        return self.batch.backend.graphs.get_constant(_create_level_nodes, *arguments) if pairs else None

    def select_top_tokens(self, logits: Tensor, rank_count: int) -> Ranked:
        """Return [rows, rank_count] candidates, with the target's token ids."""
        top = self.batch.backend.logits.top_k(logits, min(rank_count, logits.shape[1]))
        tokens, padding = self._ids[top.tokens], (0, rank_count - top.tokens.shape[1])
        if padding[1]:
            return Ranked(F.pad(tokens, padding, value=NO_TOKEN), F.pad(top.probs, padding))
        return Ranked(tokens, top.probs)

    def scatter_candidates(self, candidates: Ranked | None, level_nodes: LevelNodes | None, *shape: int) -> Ranked:
        """Return [slot_count, *shape] from one row per node of `level_nodes`; other nodes get no candidates."""
        slot_count = self.batch.slot_count
        node_count = slot_count * shape[0]
        if candidates and level_nodes and not level_nodes.is_padded and len(candidates.tokens) == node_count:
            return Ranked(*(part.view(slot_count, *shape) for part in candidates))
        scattered = Ranked.empty(node_count, *shape[1:], device=self.batch.device)
        for destination, source in zip(scattered, candidates or (), strict=False):
            assert level_nodes is not None
            destination[level_nodes.output_indexes] = source
        return Ranked(*(part.view(slot_count, *shape) for part in scattered))


class BlockHead(DraftHead):
    """A head that predicts every depth in one pass, independent of the draft tokens in between."""

    @classmethod
    def count_logit_rows(cls, spec: HeadSpec, plan: CachePlan) -> int:
        return plan.slot_count * spec.depth

    @abstractmethod
    def predict_block(self, slots: Tensor, tree: Tree, rank_count: int) -> Ranked:
        """Return [len(slots), depth, rank_count] candidates."""

    def offer(self, tree: Tree, level: slice, depth: int, rank_count: int) -> Ranked:
        if not depth:
            roots = self.get_level_nodes(tree, level)
            candidates = roots and self.predict_block(roots.slots, tree, rank_count)
            self._block = self.scatter_candidates(candidates, roots, 1, self.spec.depth, rank_count)
        return Ranked(*(part[:, :, depth].expand(-1, level.stop - level.start, -1) for part in self._block))
