"""A round whose launches are captured once and replayed."""

from dataclasses import replace
from functools import partial

from specpipe_kernels.graphs import CapturedGraph, Graphs

from ..core.draft import TargetOutput
from ..model.decoder import Decoder
from .round import Round, SlotLogprobs


class CapturedRound:
    """One graph or, if verification needs the host, graphs that end at the logits and resume at the commit.

    The graphs of one round are captured in the same call, so a drafter's `commit` always follows its own `expand`.
    """

    def __init__(self, round_: Round, decoder: Decoder, graphs: Graphs, row_count: int, verifies_on_host: bool) -> None:
        self._round, self._decoder, self._verifies_on_host = round_, decoder, verifies_on_host
        self._build_draft = partial(round_.build_draft, row_count)
        self._graph = CapturedGraph(graphs, self._run_whole_round)
        self._draft_graph = CapturedGraph(graphs, self._build_draft)
        self._commit_graph = CapturedGraph(graphs, lambda: round_.commit_path(self._target_output))

    def launch_round(self, sizes: tuple[int, ...]) -> tuple[TargetOutput, SlotLogprobs]:
        """A replay returns the draft of its capture, so the result is given this round's `sizes`."""
        self._round.layout_buffer.upload_sizes(sizes)
        if not self._verifies_on_host:
            target_output = self._graph()
            return replace(target_output, draft=replace(target_output.draft, sizes=sizes, acceptable=sizes)), {}
        drafted = self._draft_graph()
        drafted = drafted._replace(draft=replace(drafted.draft, sizes=sizes, acceptable=sizes))
        self._target_output: TargetOutput = self._round.score_draft(drafted, self._decoder.forward)
        logprobs = self._round.verify_draft(self._target_output.remove_padding())
        self._commit_graph()
        return self._target_output, logprobs

    def _run_whole_round(self) -> TargetOutput:
        target_output = self._round.score_draft(self._build_draft(), self._decoder.forward)
        self._round.verify_draft(target_output)
        self._round.commit_path(target_output)
        return target_output
