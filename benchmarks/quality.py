"""KL divergence of the model's distributions under a setting from those in float32, on a text file.

As in llama-perplexity, the text is split into chunks of 512 tokens, and the second half of each is scored.

python benchmarks/quality.py TEXT OVERRIDES...
"""

import shlex
import sys
from pathlib import Path

import torch

from specpipe.config.compose import compose
from specpipe.config.job import Job
from specpipe.model.decoder import Decoder

CHUNK_LENGTH, MAX_CHUNK_COUNT = 512, 8


def compute_log_probs(overrides: list[str], text: str) -> torch.Tensor:
    pipeline = Job(compose(["mode=none", "cache=contiguous", "runtime.max_batch=1", *overrides])).build_pipeline()
    rows, parts = 128, []
    decoder = Decoder(pipeline.model, pipeline.engine.runner.cache, rows)
    tokens = torch.tensor(pipeline.tokenizer.encode_fragment(text)[: MAX_CHUNK_COUNT * CHUNK_LENGTH], dtype=torch.int32)
    if len(tokens) < CHUNK_LENGTH:
        raise SystemExit(f"the text has {len(tokens)} tokens, and a chunk is {CHUNK_LENGTH}")
    tokens = tokens[: len(tokens) - len(tokens) % CHUNK_LENGTH].to(pipeline.model.backend.device)
    for chunk in tokens.split(CHUNK_LENGTH):
        passes = (
            decoder.build_prefill_rows(0, start, chunk[start : start + rows]) for start in range(0, CHUNK_LENGTH, rows)
        )
        log_probs = torch.cat([decoder.forward(pass_rows).logits.log_softmax(1) for pass_rows in passes])
        parts.append(log_probs[CHUNK_LENGTH // 2 : -1])
    return torch.cat(parts)


if __name__ == "__main__":
    content = Path(sys.argv[1]).read_text(encoding="utf-8-sig")
    for argument in sys.argv[2:]:
        settings = shlex.split(argument)
        expected = compute_log_probs([*settings, "runtime.dtype=float32", "runtime.weights=native"], content)
        actual = compute_log_probs(settings, content)
        divergence, top_token_matches = (
            (expected.exp() * (expected - actual)).sum(1).mean(),
            expected.argmax(1) == actual.argmax(1),
        )
        print(
            f"{argument}: KL divergence {divergence:.5f}, "
            f"the same top token at {int(top_token_matches.sum())}/{len(top_token_matches)}"
        )
