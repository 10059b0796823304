"""Base class of the drafters that are plain Python over token lists."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from specpipe_kernels.tensors import NO_TOKEN, Path, Ranked, Tree

from ..cache import CachePlan
from ..core.draft import HostTree, TargetOutput, Tokens
from ..core.runtime import MemoryBudget
from ..model.batch import Batch
from .calibration import IDENTITY_WEIGHTS, CalibratedDrafter, SourceCalibrator, count_calibrator_bytes

Candidates = Sequence[tuple[int, float]]

STEP_SIZE = 0.05
MIN_CONFIDENCE = 1e-6  # the calibrator ignores a candidate with probability 0


def _chain_hooks(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
    @wraps(second)
    def run_hooks(*arguments: Any, **keywords: Any) -> None:
        first(*arguments, *keywords.values())
        second(*arguments, **keywords)

    return run_hooks


class HostDrafter(CalibratedDrafter[SourceCalibrator]):
    """Implement `offer`. Its confidences are calibrated online against the emitted tokens."""

    needs_host, uses_device = True, False

    def __init_subclass__(cls) -> None:
        """The calibrator's hooks run before an override, which therefore need not call `super()`."""
        super().__init_subclass__()
        for name in vars(cls).keys() & {"forget", "start"}:
            setattr(cls, name, _chain_hooks(getattr(CalibratedDrafter, name), vars(cls)[name]))

    def offer(self, slot: int, path: Tokens) -> Candidates:
        """Return (token, confidence in [0, 1]) pairs, best first, that follow `batch.texts[slot]` and then `path`."""
        return ()

    def learn(self, slot: int, emitted: Tokens, scored: TargetOutput) -> None:
        """Receive the tokens `emitted` by a round. They are not yet in `batch.texts[slot]`."""

    def _create_calibrator(self, node_count: int) -> SourceCalibrator:
        return SourceCalibrator(self, IDENTITY_WEIGHTS, STEP_SIZE, node_count, self.max_ranks)

    def attach(self, batch: Batch, node_count: int) -> None:
        super().attach(batch, node_count)
        self._staging_buffer = Ranked(*(tensor.cpu() for tensor in self.calibrator.inputs))  # on a CPU, an alias
        self._staged_tokens, self._staged_probs = (tensor.numpy()[:, :, 0] for tensor in self._staging_buffer)

    def expand(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        host_tree, vocabulary_size = HostTree(tree, level.stop), self.batch.model.spec.vocab_size
        tokens, probs = self._staged_tokens, self._staged_probs
        probs[:, level] = 0
        for slot in self.batch.requests:
            for node in host_tree.list_used_nodes(slot, range(level.start, level.stop)):
                offered = self.offer(slot, host_tree.get_path(slot, node))
                valid = [candidate for candidate in offered if 0 <= candidate[0] < vocabulary_size]
                for rank, (token, confidence) in enumerate(valid[: min(ranks, self.max_ranks)]):
                    tokens[slot, node, rank], probs[slot, node, rank] = token, min(max(confidence, MIN_CONFIDENCE), 1)
        if self.batch.device.type != "cpu":
            for device_tensor, host_tensor in zip(self.calibrator.inputs, self._staging_buffer, strict=True):
                device_tensor[:, level] = host_tensor[:, level]
        return self.calibrator.rank_candidates(tree, level, ranks)

    def commit(self, scored: TargetOutput, path: Path) -> None:
        super().commit(scored, path)
        counts, tokens = path.counts.tolist(), path.tokens.tolist()
        for slot in self.batch.requests:
            if NO_TOKEN not in (emitted := tuple(tokens[slot][: counts[slot]])):
                self.learn(slot, emitted, scored)

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        return count_calibrator_bytes(plan, self.max_ranks)
