"""`task=train`: generates training data with the target model, and trains a draft head on it."""

import gc
import hashlib
import logging
import math
import shutil
from pathlib import Path
from typing import Annotated

from pydantic import Field

from ..config.job import Job
from ..core.directory_lock import lock_directory
from ..core.errors import UserError, convert_validation_errors
from ..core.files import replace_atomically
from ..core.request import Request
from ..core.schema import BoundedPositive
from ..drafter import Learned
from ..head.catalog import get_install_directory
from ..head.export import export_eagle3
from ..head.stored import FILE_NAME, read_head, write_head
from ..output.directory import OutputDirectory
from ..prompts import read_conversations
from ..train.allocator import keep_freed_memory
from ..train.corpus import Corpus
from ..train.data_generation import DataGenerator
from ..train.recorder import HiddenStateRecorder
from ..train.trainable_heads import TRAINABLE_HEADS
from ..train.trainer import Trainer, TrainingConfig, format_acceptance
from ..verifier import Match
from .base import Task
from .runner import validate_conversations

log = logging.getLogger(__name__)

MIN_FREE_DISK_BYTES = 2e9


class Train(Task):
    """`mode` selects the head kind, EAGLE-3 by default. `writing_share` is the fraction of `minutes` for data
    generation. The remaining keys are those of `TrainingConfig`."""

    def __init__(
        self,
        minutes: Annotated[float, Field(gt=0, le=1e6)] | None = 30,
        writing_share: Annotated[float, Field(gt=0, lt=1)] = 0.5,
        tokens: BoundedPositive | None = None,
        data_dir: str | None = None,
        install: bool = True,
        export: bool = False,
        **training_config: object,
    ) -> None:
        if minutes is None and tokens is None:
            raise UserError("task.minutes=null needs task.tokens, or data generation would never end")
        self.seconds, self.generation_fraction, self.tokens = (
            60 * (minutes or math.inf),
            writing_share,
            tokens or math.inf,
        )
        self.data_dir, self.install, self.export = data_dir, install, export
        with convert_validation_errors("task"):
            self.training_config = TrainingConfig.model_validate(training_config)

    def run(self, job: Job, output_dir: Path) -> None:
        method = job.stages.drafter.method if isinstance(job.stages.drafter, Learned) else "eagle"
        if method not in TRAINABLE_HEADS:
            raise UserError(f"task=train cannot train mode={method}; use one of {', '.join(TRAINABLE_HEADS)}")
        if self.export and method != "eagle":
            raise UserError(f"task.export writes EAGLE-3's layout, which a {method} head does not have")
        if job.config.prompt is not None:
            raise UserError("task=train takes prompts=FILE, or no prompts at all")
        conversations = read_conversations(job.config) if job.config.prompts else []
        job.stages, job.expected_requests = job.build_stages(HiddenStateRecorder(), Match()), 1 << 20
        directory = OutputDirectory(output_dir, job, conversations)
        validate_conversations(job, conversations)
        prompts, target = [conversation.first_request for conversation in conversations], job.target
        if not prompts:
            target.tokenizer.require_backend("generating training prompts")
        data_dir = Path(self.data_dir).expanduser() if self.data_dir else output_dir / "data"
        checkpoint = output_dir / "training.safetensors"
        directory.validate_inputs()
        with lock_directory(data_dir, "task.data_dir", wait=True):  # several runs may share it
            corpus = Corpus(data_dir, _compute_corpus_key(job, prompts), _describe_corpus_inputs(job))
            directory.write_config()
            keep_freed_memory()
            backend = job.config.runtime.load_backend(target.spec.stored_dtype)
            if not checkpoint.exists():
                self._generate_data(job, corpus, prompts)
        low_precision = backend.device.type == "cuda" or "bf16" in backend.build
        trainer = Trainer(
            target, corpus, method, self.training_config, checkpoint, backend.device, job.seed, low_precision
        )
        # Training gets the time that data generation did not use.
        seconds = self.seconds - min(corpus.seconds, self.seconds * self.generation_fraction)
        trainer.train_head(seconds)

        path, acceptance = output_dir / FILE_NAME, trainer.evaluate_acceptance()
        write_head(path, trainer.head.spec, trainer.head.export_tensors(), target, acceptance)
        metrics: dict[str, object] = {
            "method": method,
            "acceptance_by_depth": acceptance,
            "tokens": corpus.answer_tokens,
        }
        metrics |= {"writing_seconds": corpus.seconds, "training_seconds": trainer.progress.seconds}
        directory.write_metrics(metrics | {"updates": trainer.progress.updates, "head_bytes": path.stat().st_size})
        log.info("held out: %s; the head is %s", format_acceptance(acceptance), path)
        if self.export:
            export_eagle3(read_head(path, str(path), target), target, output_dir / "eagle3")
            log.info("exported to %s", output_dir / "eagle3")
        if self.install:
            _install_head(path, f"{Path(target.checkpoint.path).name}-{method}")

    def _generate_data(self, job: Job, corpus: Corpus, prompts: list[Request]) -> None:
        seconds = self.seconds * self.generation_fraction
        if corpus.seconds < seconds and corpus.answer_tokens < self.tokens:
            generator = DataGenerator(job.build_pipeline(), corpus, prompts)
            generator.generate_samples(
                seconds, self.tokens, lambda: shutil.disk_usage(corpus.directory).free > MIN_FREE_DISK_BYTES
            )
            del generator, job.model_loader.model, job.stages  # training needs none of the target's layers
            gc.collect()


def _compute_corpus_key(job: Job, prompts: list[Request]) -> str:
    requests = (
        [prompt.model_dump(exclude_unset=True) for prompt in prompts],
        job.options.system,
        job.options.chat_template,
    )
    return hashlib.sha256(repr((job.target.fingerprint, requests)).encode()).hexdigest()[:16]


def _describe_corpus_inputs(job: Job) -> dict[str, str]:
    """Return digests of what the corpus key omits: it samples only a few weights, and has no template."""
    options = job.options.model_dump(include={"tools", "chat_template_kwargs", "continue_final_message"})
    option_digests = {key: hashlib.sha256(repr(value).encode()).hexdigest() for key, value in options.items() if value}
    return job.model_loader.file_digests | option_digests


def _install_head(path: Path, name: str) -> None:
    """Copy the head to the install directory, with its content hash in the name so that it replaces no other."""
    installed = get_install_directory() / f"{name}-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.safetensors"
    with replace_atomically(installed) as temporary_path:
        shutil.copyfile(path, temporary_path)
    log.info("installed as %s, where drafter.path=auto finds it unless another head ranks higher", installed)
