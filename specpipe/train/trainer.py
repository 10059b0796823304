"""Distills the target's distributions into a head, within a time budget, with checkpoints to resume from."""

import logging
import math
import random
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..core.errors import UserError
from ..core.files import read_metadata, replace_atomically
from ..core.request import derive_seed
from ..core.schema import BoundedPositive, Schema
from ..head.spec import get_default_aux_layers
from ..head.table import Method
from ..model.info import ModelInfo
from .corpus import Corpus, TrainingSample
from .optimizer import MuonOptimizer
from .packing import PackedBatch, Teacher, split_sample
from .trainable_heads import TRAINABLE_HEADS

log = logging.getLogger(__name__)

METADATA_KEY = "specpipe_training"
CHECKPOINT_SECONDS, CHECKPOINTS_PER_EVALUATION = 60, 5
MAX_PACKED_ROWS = {"cpu": 256, "cuda": 2048}  # attention is quadratic in the rows of a packed batch
STEP_LOSS_DECAY = 0.7  # the weight of each step's loss relative to the previous step's
ALWAYS_SAMPLED_PROB, MIN_SAMPLING_PROB = 3e-3, 0.04  # of a token, in the sampled softmax
WARM_UP_UPDATES, DECAY_FRACTION = 10, 0.7
SCALE_SAMPLE_COUNT = 12  # samples from which the scale of the features is estimated


class TrainingConfig(Schema):
    epochs: Annotated[float, Field(gt=0, le=1e6)]
    steps: Annotated[int, Field(ge=1, le=16)] | None
    vocabulary: BoundedPositive
    mlp_ratio: Annotated[float, Field(gt=0, le=16)]
    batch_tokens: Annotated[int, Field(ge=1, le=1 << 24)]
    learning_rate: Annotated[float, Field(gt=0)] | None


class Progress(Schema):
    format_version: Literal[1] = 1
    texts: int  # samples in the corpus when training began: another run may add more
    seen: int = 0  # samples, over all epochs
    updates: int = 0
    seconds: float = 0.0


class Trainer:
    def __init__(
        self,
        target: ModelInfo,
        corpus: Corpus,
        method: Method,
        config: TrainingConfig,
        path: Path,
        device: torch.device,
        seed: int,
        low_precision: bool = False,
    ) -> None:
        self.low_precision = low_precision
        self.corpus, self.config, self.path, self.device, self.seed = corpus, config, path, device, seed
        self.progress = _read_progress(path) if path.exists() else Progress(texts=len(corpus))
        if self.progress.texts > len(corpus):
            raise UserError(
                f"{path} was trained on {self.progress.texts} samples, and {corpus.directory} has {len(corpus)}"
            )
        self._training_indexes, self._held_out_indexes = corpus.split_indexes(self.progress.texts)
        if not self._training_indexes:
            raise UserError(f"{len(corpus)} samples are too few to train on; raise task.minutes or task.tokens")
        counts = corpus.count_answer_tokens(self._training_indexes, target.spec.vocab_size)
        ids = counts.sort(descending=True, stable=True).indices[: config.vocabulary].sort().values
        aux_layers = get_default_aux_layers(target.spec.layer_count)
        self.teacher = Teacher(target, aux_layers, ids, device, torch.bfloat16 if low_precision else torch.float32)
        torch.manual_seed(seed % 2**32)
        # Evenly spaced, because the earliest samples are the shortest.
        stride = math.ceil(len(self._training_indexes) / SCALE_SAMPLE_COUNT)
        spaced_indexes = self._training_indexes[::stride]
        sample_batch = self.teacher.pack_samples([split_sample(corpus[index])[0] for index in spaced_indexes])
        self.head = TRAINABLE_HEADS[method](self.teacher, aux_layers, config.steps, config.mlp_ratio, sample_batch)
        self._final_std = sample_batch.final.std(0).clamp(min=1e-6)
        self.optimizer = MuonOptimizer(self.head.weights)
        if path.exists():
            stored = load_file(path)
            for name, tensor in self._get_state().items():
                tensor.detach().copy_(stored[name])

    def _get_state(self) -> dict[str, Tensor]:
        return self.head.weights | self.optimizer.state

    def _save_checkpoint(self) -> None:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self._get_state().items()}
        with replace_atomically(self.path) as temporary_path:
            save_file(tensors, temporary_path, {METADATA_KEY: self.progress.model_dump_json()})

    def _iterate_shuffled(self) -> Iterator[TrainingSample]:
        first_epoch, skipped = divmod(self.progress.seen, len(self._training_indexes))
        for epoch in count(first_epoch):
            order = random.Random(derive_seed(self.seed, "epoch", epoch)).sample(
                self._training_indexes, len(self._training_indexes)
            )
            yield from map(self.corpus.__getitem__, order[skipped * (epoch == first_epoch) :])

    def _iterate_packed_batches(self, samples: list[TrainingSample]) -> Iterator[PackedBatch]:
        pending: list[TrainingSample] = []
        for segment in (segment for sample in samples for segment in split_sample(sample)):
            if pending and sum(len(other.tokens) for other in (*pending, segment)) > MAX_PACKED_ROWS[self.device.type]:
                yield self.teacher.pack_samples(pending)
                pending = []
            pending.append(segment)
        yield self.teacher.pack_samples(pending)

    def train_head(self, max_seconds: float) -> None:
        """Train for `max_seconds` or `config.epochs`, whichever ends first. The learning rate decays toward the end."""
        samples, last_save_time, losses, checkpoint_count = self._iterate_shuffled(), time.monotonic(), [], 0
        while (budget_fraction := max(self.progress.seconds / max_seconds, self._epochs_done / self.config.epochs)) < 1:
            losses.append(self._run_update(samples, budget_fraction))
            if time.monotonic() - last_save_time > CHECKPOINT_SECONDS:
                self._save_checkpoint()
                checkpoint_count += 1
                status = f"{budget_fraction:.0%}, {self._epochs_done:.1f} epochs, loss {fmean(losses):.3f}"
                if checkpoint_count % CHECKPOINTS_PER_EVALUATION == 0:
                    status += f"; held out {format_acceptance(self.evaluate_acceptance())}"
                log.info("training: %s", status)
                last_save_time, losses = time.monotonic(), []
        self._save_checkpoint()

    @property
    def _epochs_done(self) -> float:
        return self.progress.seen / len(self._training_indexes)

    def _run_update(self, sample_stream: Iterator[TrainingSample], budget_fraction: float) -> float:
        """Take one optimizer step on the next `config.batch_tokens` answer tokens, and return their loss."""
        start, samples, progress = time.monotonic(), [next(sample_stream)], self.progress
        token_count = samples[0].answer_length
        while token_count < self.config.batch_tokens and len(samples) < len(self._training_indexes):
            samples.append(next(sample_stream))
            token_count += samples[-1].answer_length
        torch.manual_seed(derive_seed(self.seed, "update", progress.updates))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.low_precision):
            step_count, batches = (
                self.head.get_trained_step_count(budget_fraction),
                self._iterate_packed_batches(samples),
            )
            loss = sum(self._accumulate_gradients(batch, token_count, step_count) for batch in batches)
            if not math.isfinite(loss):
                raise UserError(f"the loss is not finite after {progress.updates} updates; lower task.learning_rate")
            scale = min((progress.updates + 1) / WARM_UP_UPDATES, (1 - budget_fraction) / DECAY_FRACTION, 1)
            learning_rate = (self.config.learning_rate or self.head.default_learning_rate) * scale
            self.optimizer.step(learning_rate, progress.updates + 1)
        counters = {"seen": progress.seen + len(samples), "updates": progress.updates + 1}
        self.progress = progress.model_copy(update=counters | {"seconds": progress.seconds + time.monotonic() - start})
        return loss

    def _accumulate_gradients(self, batch: PackedBatch, batch_tokens: int, step_count: int) -> float:
        """Backpropagate the cross-entropy with the target's distribution, and return the first step's loss.

        Only positions whose true token is in the draft vocabulary count. The output matrix would dominate the cost, so
        this is a sampled softmax: tokens that are unlikely throughout `batch` are subsampled and
        importance-weighted.
        """
        teacher, anchor_count, losses = self.teacher, len(batch.anchors), []
        tokens, probs = batch.labels.tokens.long(), batch.labels.probs
        max_probs = probs.new_zeros(len(teacher.ids)).scatter_reduce_(0, tokens.flatten(), probs.flatten(), "amax")
        sampling_probs = (max_probs / ALWAYS_SAMPLED_PROB + MIN_SAMPLING_PROB).clamp(max=1)
        is_sampled = torch.rand_like(sampling_probs) < sampling_probs
        sampled_ids, columns = is_sampled.nonzero()[:, 0], (is_sampled.cumsum(0) - 1).clamp(min=0)
        label_probs = F.normalize(probs * (is_sampled / sampling_probs)[tokens], p=1, dim=1)
        targets = probs.new_zeros(anchor_count, len(sampled_ids)).scatter_add_(1, columns[tokens], label_probs)
        output, corrections = teacher.output[sampled_ids], -sampling_probs[sampled_ids].log()
        in_draft_vocabulary = teacher.draft_ids_by_token[batch.gather_shifted(batch.next_tokens, 1)] >= 0
        for step, state in enumerate(islice(self.head.compute_states(batch), step_count)):
            row_count = max(anchor_count - step, 0)  # an anchor's label at this step is a later anchor's first
            weights = ((batch.steps[:row_count] > step) & in_draft_vocabulary[step:]) / batch_tokens
            logits = F.linear(state[:row_count], output, corrections).float()
            losses.append((F.cross_entropy(logits, targets[step:], reduction="none") * weights).sum())
            if self.head.state_loss_weight:
                errors = ((state - batch.gather_shifted(batch.final, step + 1)) / self._final_std).square().mean(1)
                losses[-1] = (
                    losses[-1] + self.head.state_loss_weight * (errors * (batch.steps > step)).sum() / batch_tokens
                )
        torch.stack([loss * STEP_LOSS_DECAY**step for step, loss in enumerate(losses)]).sum().backward()
        return losses[0].item()

    @torch.no_grad()
    def evaluate_acceptance(self) -> list[float]:
        """Return, for each depth, the fraction of held-out positions whose chain is correct up to that depth."""
        hits, trials = torch.zeros(2, self.head.steps, device=self.device)
        for batch in self._iterate_packed_batches([self.corpus[index] for index in self._held_out_indexes]):
            is_correct = torch.ones_like(batch.anchors, dtype=torch.bool)
            for step, state in enumerate(self.head.compute_states(batch)):
                predictions = self.teacher.ids[self.teacher.compute_logits(state).argmax(1)]
                is_correct &= (predictions == batch.gather_shifted(batch.next_tokens, step + 1)) & (batch.steps > step)
                hits[step] += is_correct.sum()
                trials[step] += (batch.steps > step).sum()
        return list((hits / trials.clamp(min=1)).tolist())


def format_acceptance(acceptance: list[float]) -> str:
    return f"{', '.join(f'{rate:.0%}' for rate in acceptance)} accepted by depth"


def _read_progress(path: Path) -> Progress:
    return read_metadata(
        path,
        METADATA_KEY,
        Progress.model_validate,
        "has invalid training metadata; remove it to retrain on the same data",
    )
