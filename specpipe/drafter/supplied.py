"""`drafter=supplied`: the request's predicted output, such as the original of a file that is being edited."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from specpipe_kernels.tensors import Ranked, Tree

from ..core.draft import HostTree, TargetOutput, Tokens
from ..logits.chain import LogitsChain
from .host import Candidates, HostDrafter

MAX_MATCH_LENGTH = 16
ANCHOR_MATCH_LENGTH = 4  # the match length from which the cursor becomes the anchor
INITIAL_MATCH_LENGTH = 3  # sets the confidence before any output


class Alignment(NamedTuple):
    """How the output aligns with the prediction."""

    cursor: int = 0  # index of the prediction's next token
    match_length: int = INITIAL_MATCH_LENGTH  # tokens before `cursor` that match the output
    anchor: int = 0  # the last cursor with `match_length >= ANCHOR_MATCH_LENGTH`
    output_suffix: Tokens = ()


@dataclass
class Prediction:
    tokens: list[int]
    alignment: Alignment = field(default_factory=Alignment)
    aligned_count: int = 0  # output tokens that `alignment` covers
    verified_count: int = 0  # leading tokens that a verifier may have tested
    positions: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by token

    def __post_init__(self) -> None:
        for position, token in enumerate(self.tokens):
            self.positions[token].append(position)

    def advance_alignment(self, alignment: Alignment, token: int) -> Alignment:
        """On a mismatch, move to the longest match; break ties by the first position at or after the anchor."""
        suffix, anchor = (*alignment.output_suffix, token)[-MAX_MATCH_LENGTH:], alignment.anchor
        cursor, match_length = alignment.cursor + 1, alignment.match_length + 1
        if self.tokens[alignment.cursor : cursor] != [token]:
            matches = [
                (self._get_match_length(position, suffix), position >= anchor, -abs(position - anchor), position)
                for position in self.positions[token]
            ]
            # A token that is not in the prediction counts as a substitution.
            match_length, _, _, position = max(matches, default=(0, True, 0, alignment.cursor))
            cursor = position + 1
        return Alignment(cursor, match_length, cursor if match_length >= ANCHOR_MATCH_LENGTH else anchor, suffix)

    def _get_match_length(self, position: int, suffix: Tokens) -> int:
        length = 1
        while length < min(len(suffix), position + 1) and self.tokens[position - length] == suffix[-1 - length]:
            length += 1
        return length


class Supplied(HostDrafter):
    name, max_ranks = "supplied", 1
    takes_supplied_drafts = can_sample = isolates_tenants = True

    def forget(self) -> None:
        super().forget()
        self._predictions: dict[int, Prediction] = {}
        self._alignments: dict[int, dict[Tokens, Alignment]] = {}  # of this round's nodes, by slot and path

    def start(self, slot: int) -> None:
        super().start(slot)
        prediction = self._predictions[slot] = Prediction(self.batch.requests[slot].draft_tokens or [])
        if self.batch.count_generated_tokens(slot):  # any token may have been tested before the preemption
            prediction.verified_count = len(prediction.tokens)

    def offer(self, slot: int, path: Tokens) -> Candidates:
        prediction = self._predictions[slot]
        if path:
            alignments = self._alignments[slot]
            alignment = alignments[path] = prediction.advance_alignment(alignments[path[:-1]], path[-1])
        else:
            for token in self.batch.texts[slot][len(self.batch.requests[slot].prompt) + prediction.aligned_count :]:
                prediction.alignment = prediction.advance_alignment(prediction.alignment, token)
                prediction.aligned_count += 1
            alignment, self._alignments[slot] = prediction.alignment, {(): prediction.alignment}
        confidence = 1 - 0.9 / (1 + min(alignment.match_length, 32)) ** 1.2
        return [(token, confidence) for token in prediction.tokens[alignment.cursor : alignment.cursor + 1]]

    def sample(self, tree: Tree, level: slice, ranks: int, chain: LogitsChain) -> tuple[Ranked, Tensor | None]:
        """A token is a valid sample of `draft_logits` only at its own position, and only until it is verified."""
        candidates, host_tree = self.expand(tree, level, ranks), HostTree(tree, level.stop)
        draft_probs = None
        for slot, request in self.batch.requests.items():
            prediction, generated_count = self._predictions[slot], self.batch.count_generated_tokens(slot)
            if (
                (logits := request.draft_logits) is None
                or generated_count < prediction.verified_count
                or self.batch.texts[slot][len(request.prompt) :] != prediction.tokens[:generated_count]
            ):
                continue
            for node in host_tree.list_used_nodes(slot, range(level.start, level.stop)):
                path = host_tree.get_path(slot, node)
                position = generated_count + len(path)
                if position < len(prediction.tokens) and list(path) == prediction.tokens[generated_count:position]:
                    if draft_probs is None:
                        draft_probs = candidates.probs.new_zeros(*candidates.probs.shape[:2], logits.shape[1])
                    draft_probs[slot, node - level.start] = logits[position].softmax(0)
        return candidates, draft_probs

    def learn(self, slot: int, emitted: Tokens, scored: TargetOutput) -> None:
        if self.batch.requests[slot].draft_logits is not None:
            host_tree, nodes = scored.draft.on_host, range(scored.draft.acceptable[slot])
            depth = max(len(host_tree.get_path(slot, node)) for node in host_tree.list_used_nodes(slot, nodes))
            prediction = self._predictions[slot]
            prediction.verified_count = max(prediction.verified_count, self.batch.count_generated_tokens(slot) + depth)
