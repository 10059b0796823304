"""The engines that compare.py times. Each takes a batch of prompts as token ids, and a temperature."""

import json
import shlex
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

import specpipe

TOP_K = 40  # when sampling


class Timing(NamedTuple):
    """In a batch, each duration is the batch's divided by its size."""

    token_ids: list[int]
    prefill_seconds: float  # until the first token
    decode_seconds: float  # from the first token to the last
    rounds: int | None = None


def list_shared_overrides(model: str, threads: int) -> list[str]:
    return [f"model.path={model}", "runtime.device=cpu", "runtime.dtype=bfloat16", f"runtime.threads={threads}"]


class Specpipe:
    """Prefix caching is disabled, as in the other engines."""

    def __init__(self, model: str, threads: int, batch: int, overrides: str) -> None:
        shared = list_shared_overrides(model, threads)
        self.pipeline = specpipe.load(
            *shared, f"runtime.max_batch={batch}", "cache.reuse=false", *shlex.split(overrides)
        )

    def generate(self, prompts: list[list[int]], max_new_tokens: int, temperature: float = 0) -> list[Timing]:
        logits = {"temperature": temperature, "top_k": TOP_K} if temperature else {}
        start, requests = time.perf_counter(), (specpipe.Request(token_ids=ids, seed=len(ids)) for ids in prompts)
        results = self.pipeline.generate_all(requests, max_new_tokens=max_new_tokens, logits=logits)
        decode = (time.perf_counter() - start - sum(result.prefill_seconds for result in results)) / len(results)
        return [Timing(result.token_ids, result.prefill_seconds, decode, result.rounds) for result in results]


class ReferenceEngine:
    """A llama-server on loopback. A single prompt uses the server's timings, which exclude HTTP overhead."""

    def __init__(self, server: str, gguf: str, threads: int, batch: int, max_length: int, flags: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [server, "-m", gguf, "-t", str(threads), "--host", "127.0.0.1", "--port", str(port)]
        command += ["-np", str(batch), "-c", str(max(4096, (max_length + 256) * batch))]
        self.process = subprocess.Popen(
            [*command, *shlex.split(flags)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        for _ in range(600):
            try:
                urllib.request.urlopen(f"{self.url}/health").close()
                return
            except urllib.error.URLError:
                if self.process.poll() is not None:
                    break
                time.sleep(0.2)
        self.process.kill()
        raise SystemExit(f"{server} did not start with {flags!r}")

    def _request_completions(self, prompts: list[list[int]], **settings: Any) -> tuple[list[dict[str, Any]], float]:
        def request_completion(slot: int) -> Any:
            request = {"prompt": prompts[slot], "id_slot": slot, "seed": len(prompts[slot])} | settings
            with urllib.request.urlopen(f"{self.url}/completion", json.dumps(request).encode()) as response:
                return json.load(response)

        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(request_completion, range(len(prompts)))), (time.perf_counter() - start) / len(prompts)

    def generate(self, prompts: list[list[int]], max_new_tokens: int, temperature: float = 0) -> list[Timing]:
        sampling = {"temperature": temperature, "top_k": TOP_K if temperature else 1, "top_p": 1, "min_p": 0}
        if len(prompts) == 1:
            replies, _ = self._request_completions(prompts, n_predict=max_new_tokens, cache_prompt=False, **sampling)
            prefill, decode = (replies[0]["timings"][key] / 1e3 for key in ("prompt_ms", "predicted_ms"))
        else:  # the server mixes prefill into decode passes, so prefill first and then decode from its cache
            _, prefill = self._request_completions(prompts, n_predict=1, cache_prompt=False, temperature=0)
            replies, decode = self._request_completions(
                prompts, n_predict=max_new_tokens, cache_prompt=True, **sampling
            )
            if any(reply["timings"]["prompt_n"] > 1 for reply in replies):
                raise SystemExit("the reference engine repeated a prefill, so its decode cannot be timed")
        # The server returns text, so its hash, repeated once per token, substitutes for the token ids.
        return [
            Timing([hash(reply["content"])] * reply["timings"]["predicted_n"], prefill, decode) for reply in replies
        ]


class _TimestampStreamer(BaseStreamer):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.timestamps.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    """`model` is a hub id or a model. `variant` is `plain`, `lookup`, `static`, or the hub id of an assistant model."""

    VARIANTS = {"plain": {}, "lookup": {"prompt_lookup_num_tokens": 4}, "static": {"cache_implementation": "static"}}

    def __init__(self, model: Any, threads: int, variant: str) -> None:
        torch.set_num_threads(threads)
        load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16)
        self.model = load(model) if isinstance(model, str) else model
        self.options = self.VARIANTS[variant] if variant in self.VARIANTS else {"assistant_model": load(variant)}

    def generate(self, prompts: list[list[int]], max_new_tokens: int, temperature: float = 0) -> list[Timing]:
        streamer, width, eos = _TimestampStreamer(), max(map(len, prompts)), self.model.generation_config.eos_token_id
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        options = {"attention_mask": (ids >= 0).long(), "max_new_tokens": max_new_tokens, "do_sample": False}
        options |= {"do_sample": True, "temperature": temperature, "top_k": TOP_K} if temperature else {}
        outputs = self.model.generate(ids.clamp(min=0), streamer=streamer, **options, **self.options)[
            :, width:
        ].tolist()
        start, first, last = (
            timestamp / len(prompts) for timestamp in (*streamer.timestamps[:2], streamer.timestamps[-1])
        )
        return [Timing(output[: [*output, eos].index(eos) + 1], first - start, last - first) for output in outputs]
