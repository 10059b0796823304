"""One timing step of gpu.py. Each result is printed and appended to a file; a failed one does not end the step."""

import argparse
import gc
import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path

import torch
from comparison import compute_decode_throughput, print_row

from specpipe.config.compose import compose
from specpipe.config.job import Job
from specpipe.core.runtime import get_device_name

EAGLE = "mode=eagle drafter.path=random:eagle tree=dynamic tree.max_depth=6"
SCRIPTED = "verifier=scripted verifier.accepted=5"
EAGLE_ROUND = f"{EAGLE} tree.max_nodes=60 {SCRIPTED}"
MAX_TOKENS_PER_ROUND, WARM_UP_ROUNDS = 6, 6
PROMPT_ROWS = 1024
REQUEST_REPEAT_COUNT = 3  # a shape that occurs once in a request is captured in the second


class Model:
    """Its pipelines share the weights."""

    def __init__(self, path: str, arguments: argparse.Namespace) -> None:
        self.arguments, self.settings = arguments, (f"model.path={path}", f"runtime.device={arguments.device}")
        self.time_rounds, self.time_requests = cache(self._time_rounds), cache(self._time_requests)

    @cached_property
    def model_loader(self):
        return Job(compose([*self.settings, "runtime.dtype=bfloat16"])).model_loader

    def create_prompts(self, batch_size: int, context: int) -> list[list[int]]:
        """Their lengths are spread evenly from a third to five thirds of `context`, which is their mean."""
        generator, vocabulary = torch.Generator().manual_seed(0), self.model_loader.model_info.spec.vocab_size
        lengths = [round(context * (1 + 4 * (index + 0.5) / batch_size) / 3) for index in range(batch_size)]
        return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]

    def build_pipeline(self, overrides: str, batch_size: int, max_length: int):
        gc.collect()  # the previous pipeline's cache
        limits = f"runtime.max_batch={batch_size}", f"cache.max_length={max_length}"
        job = Job(compose([*self.settings, "runtime.dtype=bfloat16", "cache.reuse=false", *limits, *overrides.split()]))
        job.model_loader = self.model_loader
        return job.build_pipeline()

    def start_requests(self, overrides: str, batch_size: int, context: int):
        """Return a pipeline whose requests are all decoding from captured graphs, and their results."""
        prompts = self.create_prompts(batch_size, context)
        new_token_count = MAX_TOKENS_PER_ROUND * (self.arguments.rounds + 2 * WARM_UP_ROUNDS) + batch_size + 64
        pipeline = self.build_pipeline(overrides, batch_size, len(prompts[-1]) + new_token_count)
        results = [pipeline.stream(token_ids=ids, seed=0, max_new_tokens=new_token_count).result for ids in prompts]
        while min(result.rounds for result in results) < WARM_UP_ROUNDS:
            pipeline.step()
        return pipeline, results

    def _time_rounds(self, overrides: str, batch_size: int = 1, context: int = 0) -> dict[str, float]:
        """Wall-clock tokens per second, and milliseconds a round: in all and for each stage."""
        pipeline, results = self.start_requests(overrides, batch_size, context or self.arguments.context)

        def read_counters() -> Counter[str]:
            stages = sum((Counter(result.stage_seconds) for result in results), Counter())
            return stages + Counter(round=time.perf_counter(), tokens=sum(len(it.token_ids) for it in results))

        before = read_counters()
        for _ in range(self.arguments.rounds):
            pipeline.step()
        spent = read_counters()
        spent.subtract(before)
        metrics = {"speed": spent.pop("tokens") / spent["round"]}
        metrics |= {name: 1e3 * seconds / self.arguments.rounds for name, seconds in spent.items()}
        logging.warning("%s, batch %d, context %d: %s", overrides, batch_size, context, metrics)
        return metrics

    def _time_requests(self, overrides: str) -> list[float]:
        """Decode seconds of one request, repeated with the drafter reset. Only the last run has no graph capture."""
        (prompt,), token_count, seconds = self.create_prompts(1, self.arguments.context), self.arguments.new_tokens, []
        pipeline = self.build_pipeline(overrides, 1, len(prompt) + token_count)
        for _ in range(REQUEST_REPEAT_COUNT):
            pipeline.forget()
            start = time.perf_counter()
            result = pipeline.generate(token_ids=prompt, seed=0, max_new_tokens=token_count)
            seconds.append(time.perf_counter() - start - result.prefill_seconds)
            logging.warning("%s: %.4f s, %d rounds, %s", overrides, seconds[-1], result.rounds, result.stage_seconds)
        return seconds

    def time_prefill(self, context: int) -> float:
        """Tokens per second, of the second run."""
        pipeline, results = self.start_requests("mode=none", 1, context)
        while not results[0].finish_reason:
            pipeline.step()
        return (
            context / pipeline.generate(token_ids=self.create_prompts(1, context)[0], max_new_tokens=1).prefill_seconds
        )

    def profile_kernels(self, overrides: str, batch_size: int = 1, context: int = 0) -> float:
        """Log each kernel's share of a round, and return the launches a round. With PDL, kernel times overlap."""
        pipeline, _ = self.start_requests(overrides, batch_size, context or self.arguments.context)
        with torch.profiler.profile(acc_events=True) as profile:
            for _ in range(round_count := self.arguments.rounds):
                pipeline.step()
        kernels = [event for event in profile.key_averages() if event.device_type.name == self.device.type.upper()]
        lines = (
            f"{it.self_device_time_total / round_count:9.1f} us {it.count / round_count:6.1f} x {it.key[:90]}"
            for it in sorted(kernels, key=lambda event: -event.self_device_time_total)
        )
        logging.warning("a round of %s, batch %d, context %d:\n%s", overrides, batch_size, context, "\n".join(lines))
        return sum(event.count for event in kernels) / round_count

    @property
    def device(self) -> torch.device:
        return self.model_loader.memory_budget.device

    def time_start(self) -> float:
        """Seconds from loaded weights to a pipeline that is decoding."""
        _ = self.model_loader.model
        start = time.perf_counter()
        self.start_requests("mode=none", 1, self.arguments.context)
        return time.perf_counter() - start

    def compare_matmuls(self) -> float:
        """cuBLAS's time for a layer's matrices on a prefill chunk, divided by ours. Ours includes the epilogues."""
        ops, layer = self.model_loader.model.backend.model, self.model_loader.model.layers[0]
        total_ours = total_cublas = 0.0
        for matrix in layer.matrices:
            shapes = (PROMPT_ROWS, matrix.inputs), (matrix.outputs * (1 + matrix.epilogue.gated), matrix.inputs)
            x, weight = (torch.randn(shape, device=ops.device, dtype=ops.dtype) for shape in shapes)
            out = x.new_zeros(
                PROMPT_ROWS, matrix.outputs, dtype=ops.operand_dtype if matrix.epilogue.gated else torch.float32
            )
            accumulate = matrix is not layer.mixer.qkv and matrix is not layer.mlp.up_projection
            ours = time_launch(
                partial(ops.linear, x.to(ops.operand_dtype), matrix, out, accumulate=accumulate), ops.device
            )
            cublas = time_launch(partial(torch.matmul, x, weight.T), ops.device)
            logging.warning("%s weights: %.3f ms, cuBLAS %.3f ms", shapes[1], ours, cublas)
            total_ours, total_cublas = total_ours + ours, total_cublas + cublas
        return total_cublas / total_ours

    def time_transformers(self, batch_size: int, context: int) -> float:
        """Tokens per second with a static cache, for which it compiles the model on a GPU."""
        from engines import Transformers
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(**self.model_loader.model_info.checkpoint.config)
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        engine, prompts = (
            Transformers(model, torch.get_num_threads(), "static"),
            self.create_prompts(batch_size, context),
        )
        return compute_decode_throughput([engine.generate(prompts, self.arguments.rounds) for _ in range(2)][-1])


def time_launch(launch: Callable[[], object], device: torch.device) -> float:
    """In milliseconds."""
    if device.type == "cuda":
        from triton.testing import do_bench

        return do_bench(launch, return_mode="median")
    start = time.perf_counter()
    launch()
    return 1e3 * (time.perf_counter() - start)


# A measurement's name, its target on an H100, and the function that takes it.
Measurement = tuple[str, str, Callable[[], float]]


def list_small(arguments: argparse.Namespace) -> list[Measurement]:
    model = Model(arguments.small, arguments)
    plain, recall = (partial(model.time_requests, f"mode={it} logits.temperature=5") for it in ("none", "recall"))
    return [
        ("1B start, s", "", model.time_start),
        ("1B plain, tokens/s", ">= 950", lambda: model.time_rounds("mode=none")["speed"]),
        ("1B recall on random text, of plain", ">= 0.9", lambda: plain()[-1] / recall()[-1]),
        ("1B recall in a first request, of plain", "", lambda: plain()[0] / recall()[0]),
        ("1B plain, launches a round", "", partial(model.profile_kernels, "mode=none")),
    ]


def list_large(arguments: argparse.Namespace) -> list[Measurement]:
    model = Model(arguments.large, arguments)

    def compare_scoring(context: int) -> float:
        tree = model.time_rounds(f"{EAGLE} tree.top_k=11 tree.max_nodes=63 {SCRIPTED}", 1, context)
        return tree["score"] / model.time_rounds("mode=none", 1, context)["round"]

    def time_batch(batch_size: int) -> float:
        return model.time_rounds("mode=none", batch_size, arguments.batch_context)["speed"]

    batches = zip(arguments.batch_sizes, (">= 4200", ">= 10500"), strict=False)
    contexts = (arguments.context, "<= 1.15"), (arguments.long_context, "<= 1.3")
    return [
        ("8B start, s", "<= 90", model.time_start),
        ("8B plain, tokens/s", ">= 175", lambda: model.time_rounds("mode=none", 1, arguments.context)["speed"]),
        ("8B EAGLE-3 round, ms", "<= 8", lambda: model.time_rounds(EAGLE_ROUND)["round"]),
        *((f"8B scoring 64 nodes at {n} tokens, plain steps", it, partial(compare_scoring, n)) for n, it in contexts),
        *((f"8B plain at batch {n}, tokens/s", target, partial(time_batch, n)) for n, target in batches),
        ("8B prefill matmuls, of cuBLAS", ">= 0.8", model.compare_matmuls),
        *((f"8B prefill of {n} tokens, tokens/s", "", partial(model.time_prefill, n)) for n, _ in contexts),
        ("8B plain, launches a round", "", partial(model.profile_kernels, "mode=none")),
        ("8B EAGLE-3, launches a round", "", partial(model.profile_kernels, EAGLE_ROUND)),
    ]


def list_griffin(arguments: argparse.Namespace) -> list[Measurement]:
    model, medusa = (
        Model(arguments.griffin, arguments),
        f"mode=medusa drafter.path=random:medusa tree=medusa {SCRIPTED}",
    )
    return [
        ("Griffin plain, tokens/s", "", lambda: model.time_rounds("mode=none")["speed"]),
        ("Griffin Medusa round of 64 nodes, ms", "", lambda: model.time_rounds(medusa)["round"]),
    ]


def list_transformers(arguments: argparse.Namespace) -> list[Measurement]:
    small, large = Model(arguments.small, arguments), Model(arguments.large, arguments)
    batch = arguments.batch_sizes[0], arguments.batch_context
    return [
        ("1B transformers, tokens/s", "", partial(small.time_transformers, 1, arguments.context)),
        ("8B transformers, tokens/s", "", partial(large.time_transformers, 1, arguments.context)),
        (f"8B transformers at batch {batch[0]}, tokens/s", "", partial(large.time_transformers, *batch)),
    ]


STEPS = {"small": list_small, "large": list_large, "griffin": list_griffin, "transformers": list_transformers}


def take_measurement(name: str, target: str, measure: Callable[[], float]) -> dict[str, object]:
    try:
        value = measure()
    except Exception as error:
        logging.exception("%s failed", name)
        print_row([name, "FAILED", target, ""])
        return {"name": name, "error": repr(error)}
    sign, _, bound = target.partition(" ")
    is_met = target and (value >= float(bound) if sign == ">=" else value <= float(bound))
    print_row([name, f"{value:.2f}", target, "met" if is_met else "MISSED" * bool(target)])
    return {"name": name, "value": value, "target": target}


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--large", default="random:llama-3.1-8b")
    parser.add_argument("--small", default="random:llama-3.2-1b")
    parser.add_argument("--griffin", default="random:recurrentgemma-2b")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=(32, 128))
    parser.add_argument("--new-tokens", type=int, default=256, help="of each request that is timed whole")
    for name, default in ("context", 1000), ("long-context", 16000), ("batch-context", 300), ("rounds", 40):
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args(argv)


def main() -> None:
    arguments, failure_count = parse_arguments(), 0
    machine = {"device": get_device_name(torch.device(arguments.device)), "torch": torch.__version__}
    print_row([machine["device"], "measured", "target on an H100", ""], is_heading=True)
    for measurement in STEPS[arguments.step](arguments):
        result = take_measurement(*measurement)
        failure_count += "error" in result
        with arguments.results.open("a") as file:
            print(json.dumps(result | machine), file=file)
    raise SystemExit(bool(failure_count))


if __name__ == "__main__":
    main()
