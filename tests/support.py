"""Tiny models, back ends and a scripted drafter for the tests."""

import json
import re
import resource
import shlex
import time
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from specpipe.config.compose import compose
from specpipe.config.job import Job
from specpipe.drafter import Drafter
from specpipe.head.stored import write_head
from specpipe.model.decoder import Decoder
from specpipe.model.info import ModelInfo
from specpipe.model.tokenizer import make_byte_tokenizer
from specpipe.train.corpus import TrainingSample
from specpipe.train.packing import Teacher
from specpipe.train.trainable_heads import TRAINABLE_HEADS
from specpipe_kernels import load_backend
from specpipe_kernels.tensors import NO_TOKEN, Ranked

ROOT = Path(__file__).parents[1]
GPU = torch.cuda.is_available()
VOCABULARY, EOS = 259, 256
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not GPU, reason="Triton's interpreter has no bfloat16")
TUNED = [
    *(("numba", dtype) for dtype in ("bfloat16", "float16", "float32")),
    *(pytest.param("triton", dtype, marks=needs_triton) for dtype in ("float16", "float32")),
    pytest.param("triton", "bfloat16", marks=needs_gpu),
]
TUNED_NAMES = ["numba", pytest.param("triton", marks=needs_triton)]


@cache
def backend(name, dtype="float32"):
    return load_backend(name, torch.device("cuda" if GPU and name == "triton" else "cpu"), getattr(torch, dtype), 2)


class FromHost:
    """Calls ops with tensors of the CPU, wherever the ops run, and brings back what they wrote."""

    def __init__(self, name, group):
        self._ops, self._device = getattr(backend(name), group), backend(name).device

    def __getattr__(self, op):
        def moved(tensor):
            """With its storage, so that views of one buffer stay so."""
            if id(storage := tensor.untyped_storage()) not in copies:
                copies[id(storage)] = storage, storage.to(device=self._device)
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=tensor.dtype, device=self._device).set_(copies[id(storage)][1], *view)

        def call(*arguments):
            result = getattr(self._ops, op)(*tree_map_only(torch.Tensor, moved, arguments))
            for storage, copy in copies.values():
                storage.copy_(copy)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        copies = {}
        return getattr(self._ops, op) if self._device.type == "cpu" else call


SIZES = {"hidden_size": 60, "intermediate_size": 70, "num_hidden_layers": 2, "head_dim": 10}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 8}
MIXED_LAYERS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": SIZES,
    "mistral": SIZES | WINDOW,
    "qwen2": SIZES | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": SIZES | {"head_dim": 14},
    "gemma2": SIZES
    | WINDOW
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 7},
    "gemma3_text": SIZES | MIXED_LAYERS | {"query_pre_attn_scalar": 7},
    "phi3": SIZES | {"partial_rotary_factor": 0.6},
    "gpt2": {"n_embd": 45, "n_head": 3, "n_layer": 2},
    "recurrent_gemma": {
        "hidden_size": 36,
        "lru_width": 39,
        "intermediate_size": 100,
        "num_hidden_layers": 3,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "attention_window_size": 8,
        "logits_soft_cap": 5.0,
    },
}


def make_sentencepiece_tokenizer():
    """In the style of Llama 2: a space marker, which the start of a text gets too, and byte fallback."""
    merges = [("▁", "N"), ("▁N", "o"), ("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "▁"), ("N", "o")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<end>", "<s>", *"▁abNo.é山", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<end>", "<s>"])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", EOS + 1)])
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def write_model(directory, seed=0, shard_size="1GB", family="llama", tokenizer="bytes", **changes):
    """Sizes fit no vector width, and weights are large enough for every earlier token to matter."""
    settings = {"vocab_size": VOCABULARY, "max_position_embeddings": 256, "initializer_range": 0.2}
    if tokenizer == "sentencepiece":
        settings["vocab_size"] = make_sentencepiece_tokenizer().get_vocab_size()
    settings |= dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"))
    if "gemma" in family:  # tied to its scaled embedding, a random Gemma repeats one token
        settings["tie_word_embeddings"] = False
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | FAMILIES[family] | changes))
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("norm", "bias", "ln_")) or family == "recurrent_gemma":
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory, max_shard_size=shard_size)
    backend = {"bytes": make_byte_tokenizer, "sentencepiece": make_sentencepiece_tokenizer}[tokenizer]()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(
        directory
    )
    return directory


def write_untrained_heads(directory):
    """One of each kind for a model of two layers, in its `heads` directory."""
    target = ModelInfo(str(directory))
    teacher = Teacher(target, [1, 1, 2], torch.arange(target.spec.vocab_size), torch.device("cpu"))
    sample = teacher.pack_samples([TrainingSample(torch.arange(9), torch.randn(8, 3, target.spec.hidden_size), 2)])
    for method, kind in TRAINABLE_HEADS.items():
        head = kind(teacher, [1, 1, 2], None, 1.0, sample)
        write_head(directory / "heads" / f"{method}.safetensors", head.spec, head.export_tensors(), target, [0.5])
    return directory / "heads"


def make_job(directory, *overrides):
    given = {override.partition("=")[0] for override in overrides}
    on_cpu = [] if "runtime.device" in given or "runtime.backend=triton" in overrides else ["runtime.device=cpu"]
    composed = deepcopy(_compose(*on_cpu, *overrides))
    if "model.path" not in given:
        composed["model"]["path"] = str(directory)
    return Job(composed)


@cache
def _compose(*overrides):
    """Hydra takes longer than most generations here."""
    return compose(overrides)


def documented(page, program="specpipe"):
    """The arguments of each command that a page shows."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    commands = (part for line in "".join(blocks).replace("\\\n", "").splitlines() for part in line.split(" && "))
    return [words[1:] for words in map(shlex.split, commands) if Path(words[0]).name == program]


def make_pipeline(directory, *overrides, drafter=None):
    job = make_job(directory, *overrides)
    return job.build_pipeline(job.build_stages(drafter))


def make_decoder(directory, *overrides, aux_layers=()):
    """Two slots with room for 26 nodes, whose pages need no reserving."""
    job = make_job(directory, "cache=contiguous", "runtime.max_batch=2", "tree.max_nodes=25", *overrides)
    return Decoder(job.model, job.plan.allocate_cache(job.model.backend), 128, aux_layers)


def run_prompt(decoder, tokens, start=0, slot=0, logit_rows=None):
    tokens = torch.tensor(tokens, dtype=torch.int32, device=decoder.model.backend.device)
    output = decoder.forward(decoder.build_prefill_rows(slot, start, tokens), logit_rows)
    return output.logits.to("cpu", copy=True), output.hidden.to("cpu", copy=True)


def tokens_of(results):
    return [result.token_ids for result in results]


def require_hub(name):
    try:
        hf_hub_download(name, "config.json")
    except (HfHubHTTPError, LocalEntryNotFoundError):
        pytest.skip("the hub cannot be reached")
    return name


def random_tokens(count, seed=0, below=256):
    return torch.randint(below, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@contextmanager
def limit_file_size(max_bytes):
    """As on a full disk, a write past `max_bytes` is partly done and then fails."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, lines):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def shared_vectors(name):
    path = ROOT.parent / "shared" / "vectors" / name
    if not path.exists():
        pytest.skip("the published vectors are not beside the checkout")
    return json.loads(path.read_text())


class Oracle(Drafter):
    """Knows the output and offers it at `rank`, except at the output positions in `mistakes`."""

    name, max_ranks = "oracle", 16

    def __init__(self, output=(), mistakes=(), rank=0):
        self.output, self.mistakes, self.rank = list(output), set(mistakes), rank

    def expand(self, tree, level, ranks):
        offers = Ranked.empty(self.batch.slot_count, level.stop - level.start, ranks, device=self.batch.device)
        generated = (self.batch.sequences.lengths - self.batch.sequences.prompt_lengths).tolist()
        for slot, depths in enumerate(tree.depths[:, level].tolist()):
            for node, depth in enumerate(depths):
                position = generated[slot] + depth
                if 0 <= position < len(self.output) and tree.tokens[slot, level.start + node] != NO_TOKEN:
                    shifts = torch.arange(ranks) - self.rank + 100 * (position in self.mistakes)
                    offers.tokens[slot, node] = (self.output[position] + shifts) % VOCABULARY
                    offers.probs[slot, node] = 0.6 * 0.4 ** torch.arange(ranks)
        return offers


class SlowDrafter(Drafter):
    def commit(self, scored, path):
        time.sleep(0.2)


class FailingDrafter(SlowDrafter):
    def start(self, slot):
        if len(self.batch.texts[slot]) >= 100:
            raise RuntimeError("a scripted failure")


def record_drafts(pipeline):
    """A list that gets, for each round, the paths of slot 0's acceptable nodes."""
    rounds, draft = [], pipeline.stages.tree.build_draft

    def recording():
        made = draft()
        rounds.append(
            [made.on_host.get_path(0, node) for node in made.on_host.list_used_nodes(0, range(1, made.acceptable[0]))]
        )
        return made

    pipeline.stages.tree.build_draft = recording
    return rounds
