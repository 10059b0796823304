"""Records a request's rounds: each tree, its accepted path, and where every token came from."""

from collections.abc import Mapping
from typing import NamedTuple

from specpipe_kernels.tensors import Path, Ranked, Tree

from .batch import BatchState
from .draft import Draft, HostTree

TARGET = "target"  # the source of a token that was not in the draft


class TraceRecord(NamedTuple):
    """A slot's acceptable nodes, renumbered from the root's 0."""

    tokens: list[int]
    parents: list[int]
    probabilities: list[float]
    path: list[int]
    sources: list[str]  # of the path's nodes below the root


def record_sources(batch: BatchState, tree: Tree, level: slice, candidates: Mapping[str, Ranked]) -> None:
    """In each traced slot, attribute every candidate to the source that gives it the highest probability."""
    for slot in batch.traced_slots:
        host = HostTree(tree, level.stop)
        for node in host.list_used_nodes(slot, range(level.start, level.stop)):
            index, path = (slot, node - level.start), host.get_path(slot, node)
            entries = (
                (prob, token, name)
                for name, ranked in candidates.items()
                for token, prob in zip(ranked.tokens[index].tolist(), ranked.probs[index].tolist(), strict=True)
            )
            batch.sources |= {(slot, (*path, token)): name for _, token, name in sorted(entries)}


def record_trace(batch: BatchState, slot: int, draft: Draft, path: Path, drafter_name: str) -> TraceRecord:
    host, scores = draft.on_host, draft.tree.scores[slot].tolist()
    indexes = {node: index for index, node in enumerate(host.list_used_nodes(slot, range(draft.acceptable[slot])))}
    accepted = path.nodes[slot, : int(path.counts[slot])].tolist()
    return TraceRecord(
        [host.tokens[slot][node] for node in indexes],
        [indexes.get(host.parents[slot][node], -1) for node in indexes],
        [round(scores[node], 3) for node in indexes],
        [indexes[node] for node in accepted],
        [batch.sources.get((slot, host.get_path(slot, node)), drafter_name) for node in accepted[1:]],
    )
