"""Acceptance length of draft heads with large trees, on first turns, with greedy decoding.

A head reads the target's hidden states on the accepted path only, so the target runs once and each run replays it.
The counts equal those of `task=bench`, which would spend most of an hour on the rejected nodes.

python benchmarks/acceptance.py PROMPTS.jsonl OVERRIDES...
"""

import shlex
import sys

import torch

from specpipe import Request
from specpipe.config.compose import compose
from specpipe.config.job import Job
from specpipe.model.decoder import DecoderOutput
from specpipe.output.metrics import summarise_results
from specpipe.prompts import read_conversations
from specpipe.train.corpus import TrainingSample
from specpipe.train.recorder import HiddenStateRecorder, get_recorded_layers

SETTINGS = "max_new_tokens=128", "cache.reuse=false"


def record_samples(job: Job) -> list[TrainingSample]:
    pipeline = job.build_pipeline(job.build_stages(recorder := HiddenStateRecorder()))
    generations = [pipeline.stream(conversation.first_request) for conversation in read_conversations(job.config)]
    for generation in generations:
        recorder.track_request(generation.request)
    return list(filter(None, [recorder.pop_sample(entry.request, entry.wait().token_ids) for entry in generations]))


def replay_samples(job: Job, samples: list[TrainingSample]) -> dict:
    pipeline, spec, results = job.build_pipeline(), job.target.spec, []
    columns = [get_recorded_layers(spec.layer_count).index(layer) for layer in pipeline.stages.drafter.hidden_layers]
    for sample in samples:

        def forward(rows, logit_rows=None, sample=sample):
            """Return the recorded output at each node's position, which is exact for accepted nodes."""
            positions = rows.positions.clamp(max=len(sample.features) - 1)
            next_tokens = sample.tokens[1 + (positions if logit_rows is None else positions[logit_rows])]
            logits = torch.zeros(len(next_tokens), spec.vocab_size).scatter_(1, next_tokens[:, None].long(), 1)
            return DecoderOutput(logits, sample.features[positions][:, columns].transpose(0, 1).float())

        pipeline.engine.runner.decoder.forward = forward
        results.append(pipeline.generate(Request(token_ids=sample.tokens[: sample.prompt_length].tolist())))
    return summarise_results(results)


if __name__ == "__main__":
    recording_job = Job(compose([f"prompts={sys.argv[1]}", "mode=none", "runtime.max_batch=16", *SETTINGS]))
    recorded = record_samples(recording_job)
    for overrides in sys.argv[2:]:
        job = Job(compose([*SETTINGS, *shlex.split(overrides)]))
        job.model_loader = recording_job.model_loader
        metrics = replay_samples(job, recorded)
        print(f"{overrides}: {metrics['tokens_per_round']:.2f} tokens per round, on {len(recorded)} outputs")
