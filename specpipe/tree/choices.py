"""Medusa choices, compiled to tensors. A choice identifies a node by the ranks along its path."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from specpipe_kernels.tensors import pack_mask

from ..core.errors import UserError

Choice = tuple[int, ...]


@dataclass(frozen=True)
class CompiledChoices:
    """Node 0 is the root; the others are ordered by depth, then by their ranks. Tensors are int32."""

    top_ks: Tensor  # [depth]: the ranks needed at each depth
    parents: Tensor  # [nodes]; -1 for the root
    position_offsets: Tensor  # [nodes]
    tree_ids: Tensor  # [nodes - 1]: each node's index in the concatenated top-k lists of all depths
    paths: Tensor  # [leaves, depth + 1]: the path to each leaf, padded with -1
    packed_mask: Tensor  # [nodes, words]: each node's ancestors and itself

    @property
    def total_paths(self) -> int:
        return len(self.paths)


def validate_choices(choices: Sequence[Sequence[int]]) -> list[Choice]:
    validated = [tuple(choice) for choice in choices]
    all_choices, seen = {(), *validated}, set()
    for choice in validated:
        if not choice:
            raise UserError("[] is not a choice; the root is implicit")
        if min(choice) < 0:
            raise UserError(f"{list(choice)} has a negative rank")
        if choice in seen:
            raise UserError(f"{list(choice)} is listed twice")
        if choice[:-1] not in all_choices:
            raise UserError(f"{list(choice)} is missing its parent, {list(choice[:-1])}")
        seen.add(choice)
    return validated


def truncate_choices(choices: Sequence[Choice], max_nodes: int, max_depth: int) -> list[Choice]:
    """Keep the first `max_nodes` in listed order. A choice listed before its ancestors is preceded by them."""
    within_depth = (choice for choice in choices if len(choice) <= max_depth)
    return list(dict.fromkeys(choice[: end + 1] for choice in within_depth for end in range(len(choice))))[:max_nodes]


def sort_into_node_order(choices: Sequence[Choice]) -> list[Choice]:
    """Return the choices by node index, starting with the root's empty choice."""
    return [(), *sorted(choices, key=lambda choice: (len(choice), choice))]


def compile_choices(choices: Sequence[Sequence[int]]) -> CompiledChoices:
    nodes = sort_into_node_order(validate_choices(choices))
    node_indices, depth = {choice: index for index, choice in enumerate(nodes)}, len(nodes[-1])
    node_paths = {choice: [node_indices[choice[:end]] for end in range(len(choice) + 1)] for choice in nodes}
    top_ks = [1 + max(choice[-1] for choice in nodes if len(choice) == level + 1) for level in range(depth)]
    list_starts = list(accumulate(top_ks, initial=0))
    leaves = sorted(set(nodes) - {choice[:-1] for choice in nodes[1:]})
    is_ancestor = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)
    for choice, index in node_indices.items():
        is_ancestor[index, node_paths[choice]] = True

    def create_tensor(values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    return CompiledChoices(
        top_ks=create_tensor(top_ks),
        parents=create_tensor([-1] + [node_indices[choice[:-1]] for choice in nodes[1:]]),
        position_offsets=create_tensor([len(choice) for choice in nodes]),
        tree_ids=create_tensor([list_starts[len(choice) - 1] + choice[-1] for choice in nodes[1:]]),
        paths=create_tensor([node_paths[leaf] + [-1] * (depth - len(leaf)) for leaf in leaves]),
        packed_mask=pack_mask(is_ancestor),
    )
