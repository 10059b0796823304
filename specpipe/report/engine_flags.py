"""The closest settings of other engines to a config. docs/export.md names the versions that they were read from."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.logits_settings import SAMPLING_KEYS
from ..head.stored import FILE_NAME
from .shell import ShellSyntax, quote_argument

TABLE_METHODS = ("suffix", "prompt_lookup", "ngram_mod")
MAX_DRAFT_DEPTH = 16
DEFAULT_ACCEPTANCE_LENGTH = 2.0  # of a config that has not been run


@dataclass
class Plan:
    """A config in the terms that engines have in common. `notes` collects what is lost."""

    config: dict[str, Any]
    method: str  # none, eagle, eagle3, dflash, medusa, redrafter, model, one of TABLE_METHODS, or another name
    draft_path: str | None
    depth: int
    top_k: int  # 1 for a chain
    node_count: int  # without the root
    notes: list[str] = field(default_factory=list)

    def get_value(self, key: str) -> Any:
        """Return None for `auto`."""
        group, _, name = key.partition(".")
        return None if (value := self.config[group].get(name)) == "auto" else value

    def select_method(self, engine_name: str, supported: set[str]) -> str:
        """Fall back to matching earlier text, which every engine has."""
        if self.method == "none" or self.method in supported:
            return self.method
        self.notes.append(f"{engine_name} lacks the {self.method} drafter, so this matches earlier text instead.")
        return "suffix" if "suffix" in supported else "prompt_lookup"

    def require_chain(self, engine_name: str) -> None:
        if self.top_k > 1 and self.method != "none":
            self.notes.append(f"{engine_name} has no tree for this drafter, so this drafts a chain of {self.depth}.")

    def list_flags(self, flags: dict[str, str]) -> list[str]:
        """`flags` has the flag of each config key. A key that is not set gives none."""
        values = ((flag, self.get_value(key)) for key, flag in flags.items())
        return [word for flag, value in values if value is not None for word in (flag, str(value))]


def _has_specpipe_format(path: str) -> bool:
    return path.endswith(".safetensors") or path.startswith("random:") or Path(path, FILE_NAME).is_file()


def build_plan(config: dict[str, Any], description: dict[str, Any]) -> Plan:
    """`description` has the resolved `drafter` and `tree` of metrics.json, and `tokens_per_round` if it was run."""
    drafter, tree, notes = description["drafter"], description["tree"], []
    source = drafter.get("head") or drafter.get("model") or drafter.get("sources", {}).get("model") or drafter
    if source is not drafter and drafter["name"] != "external":
        notes.append(f"Only the {source['name']} part of the {drafter['name']} drafter is exported.")
    method = ("eagle3" if source.get("kind") == "eagle3" else source["name"]) if tree["max_nodes"] else "none"
    if (path := source.get("path")) and _has_specpipe_format(path):
        hint = " task.export=true of task=train writes one that it can load." * method.startswith("eagle")
        notes.append(f"The {source['name']} head is in specpipe's own format, so this matches earlier text.{hint}")
        method, path = "suffix", None
    depth, node_count = min(tree["max_depth"], source.get("depth") or MAX_DRAFT_DEPTH), tree["max_nodes"]
    top_k = config["tree"].get("top_k") or config["tree"].get("width") or 1
    if tree["name"] in ("auto", "lookahead"):
        acceptance_length = description.get("tokens_per_round") or DEFAULT_ACCEPTANCE_LENGTH
        depth = node_count = min(round(acceptance_length) + 1, depth)
        top_k = 1
        if method != "none":
            notes.append(f"The engine lacks tree={tree['name']}, which sizes each draft; this is a chain of {depth}.")
    elif tree["name"] == "choices" and node_count > tree["max_depth"]:
        top_k = -(-node_count // depth)
        notes.append("The engine lacks static trees, so the tree's shape is not kept.")
    return Plan(config, method, path, depth, top_k, min(node_count, depth * top_k), notes)


def _note_common_gaps(plan: Plan, exported_keys: tuple[str, ...], changed_keys: list[str]) -> None:
    if (verifier := plan.config["verifier"]["_target_"].rpartition(".")[2].lower()) != "match":
        plan.notes.append(f"verifier={verifier} is not exported; the engine uses its own lossless rule.")
    if plan.get_value("runtime.weights") != "native":
        plan.notes.append(f"runtime.weights={plan.get_value('runtime.weights')} needs a quantised checkpoint there.")
    covered = ("drafter", "tree", "verifier", "model.", "runtime.", "cache.reuse", "cache.max_length", *exported_keys)
    if other_keys := [key for key in changed_keys if not key.startswith(covered)]:
        plan.notes.append(f"Not exported, and for a client to send where it applies: {', '.join(other_keys)}.")


def _build_vllm(plan: Plan) -> list[list[str]]:
    method = plan.select_method("vLLM", {"eagle", "eagle3", "dflash", "model", "suffix", "prompt_lookup"})
    plan.require_chain("vLLM")
    name = {"model": "draft_model", "prompt_lookup": "ngram"}.get(method, method)
    settings: dict[str, Any] = {"method": name, "num_speculative_tokens": plan.depth}
    if method not in TABLE_METHODS:
        settings |= {"model": plan.draft_path, "revision": plan.get_value("drafter.revision")}
    elif method == "prompt_lookup":
        settings |= {"prompt_lookup_min": 1, "prompt_lookup_max": plan.get_value("drafter.max_match")}
    else:
        settings["suffix_decoding_max_spec_factor"] = plan.get_value("drafter.factor")
        settings["suffix_decoding_min_token_prob"] = plan.get_value("drafter.min_prob")
        settings["suffix_decoding_max_cached_requests"] = 0 if plan.get_value("drafter.memory") == "request" else None
    command = ["vllm", "serve", plan.get_value("model.path")]
    command += plan.list_flags({"model.revision": "--revision", "runtime.dtype": "--dtype"})
    command += plan.list_flags({"runtime.max_batch": "--max-num-seqs", "cache.max_length": "--max-model-len"})
    command += ["--no-enable-prefix-caching"] * (plan.get_value("cache.reuse") is False)
    if method != "none":
        command += "--speculative-config", json.dumps({key: it for key, it in settings.items() if it is not None})
    return [command]


def _build_sglang(plan: Plan) -> list[list[str]]:
    method = plan.select_method("SGLang", {"eagle", "eagle3", "dflash", "model", "suffix"})
    command = ["python", "-m", "sglang.launch_server"]
    command += plan.list_flags({"model.path": "--model-path", "model.revision": "--revision"})
    command += plan.list_flags({"runtime.dtype": "--dtype", "runtime.max_batch": "--max-running-requests"})
    command += plan.list_flags({"cache.max_length": "--context-length"})
    command += ["--disable-radix-cache"] * (plan.get_value("cache.reuse") is False)
    if method == "none":
        return [command]
    settings: dict[str, Any] = {"algorithm": {"model": "STANDALONE", "suffix": "NGRAM"}.get(method, method.upper())}
    if method == "suffix":
        settings["ngram-max-bfs-breadth"] = plan.top_k
    else:
        settings |= {"draft-model-path": plan.draft_path, "draft-model-revision": plan.get_value("drafter.revision")}
    if method == "dflash":
        plan.require_chain("SGLang")
    elif method != "suffix":
        settings |= {"num-steps": plan.depth, "eagle-topk": plan.top_k}
    settings["num-draft-tokens"] = 1 + (plan.depth if method == "dflash" else plan.node_count)
    flags = (word for key, it in settings.items() if it is not None for word in (f"--speculative-{key}", str(it)))
    return [[*command, *flags]]


def _build_trtllm(plan: Plan) -> list[list[str]]:
    method = plan.select_method("TensorRT-LLM", {"eagle3", "dflash", "model", "suffix"})
    keys = {"revision": "model.revision", "dtype": "runtime.dtype", "max_batch_size": "runtime.max_batch"}
    options = {name: plan.get_value(key) for name, key in (keys | {"max_seq_len": "cache.max_length"}).items()}
    options = {name: value for name, value in options.items() if value is not None}
    if plan.get_value("cache.reuse") is False:
        options["kv_cache_config"] = {"enable_block_reuse": False}
    if method != "none":
        name = {"eagle3": "Eagle3", "dflash": "DFlash", "model": "Draft_Target", "suffix": "SA"}[method]
        settings = options["speculative_config"] = {"decoding_type": name, "max_draft_len": plan.depth}
        settings |= {} if method == "suffix" else {"speculative_model": plan.draft_path}
        if method == "eagle3" and plan.top_k > 1:
            settings |= {"use_dynamic_tree": True, "dynamic_tree_max_topK": plan.top_k}
            settings["max_total_draft_tokens"] = plan.node_count
        else:
            plan.require_chain("TensorRT-LLM")
    return [  # JSON is YAML too
        ["printf", "%s\\n", json.dumps(options), ShellSyntax(">"), "trtllm.yaml"],
        ["trtllm-serve", plan.get_value("model.path"), "--config", "trtllm.yaml"],
    ]


def _build_llama_cpp(plan: Plan) -> list[list[str]]:
    method = plan.select_method("llama.cpp", {"eagle3", "dflash", "model", "prompt_lookup", "ngram_mod"})
    plan.require_chain("llama.cpp")

    def name_gguf(path: str, *options: str) -> str:
        gguf_path = f"./{Path(path).name}.gguf"
        arguments = "convert_hf_to_gguf.py", path, *options, "--outfile", gguf_path
        plan.notes.append(f"Convert a local copy first: {' '.join(map(quote_argument, arguments))}")
        return gguf_path

    command = ["llama-server", "--model", name_gguf(plan.get_value("model.path"))]
    command += plan.list_flags({"runtime.threads": "--threads", "runtime.max_batch": "--parallel"})
    command += plan.list_flags({f"logits.{key}": f"--{key.replace('_', '-')}" for key in SAMPLING_KEYS})
    if max_length := plan.get_value("cache.max_length"):  # its slots divide the context
        command += "--ctx-size", str(max_length * (plan.get_value("runtime.max_batch") or 1))
    command += ["--no-cache-prompt"] * (plan.get_value("cache.reuse") is False)
    if method == "ngram_mod":
        names = {"n": "n-match", "n_min": "n-min", "n_max": "n-max"}
        command += "--spec-type", "ngram-mod"
        command += plan.list_flags({f"drafter.{key}": f"--spec-ngram-mod-{name}" for key, name in names.items()})
    elif method == "prompt_lookup":
        match_length = plan.get_value("drafter.max_match") if plan.method == method else 3
        command += "--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", str(match_length)
        command += "--spec-ngram-simple-size-m", str(max(plan.depth, match_length))  # it drops shorter drafts
    elif method != "none":
        command += "--spec-type", f"draft-{'simple' if method == 'model' else method}"
        options = () if method == "model" else ("--target-model-dir", plan.get_value("model.path"))
        command += "--spec-draft-model", name_gguf(plan.draft_path or "", *options)
        command += "--spec-draft-n-max", str(plan.depth)
    return [command]


ENGINE_BUILDERS: dict[str, Callable[[Plan], list[list[str]]]] = {
    "vllm": _build_vllm,
    "sglang": _build_sglang,
    "trtllm": _build_trtllm,
    "llama.cpp": _build_llama_cpp,
}


def build_commands(engine: str, plan: Plan, changed_keys: list[str]) -> list[list[str]]:
    """`changed_keys` are the config's keys that differ from the defaults."""
    commands = ENGINE_BUILDERS[engine](plan)
    _note_common_gaps(plan, tuple(f"logits.{key}" for key in SAMPLING_KEYS) * (engine == "llama.cpp"), changed_keys)
    plan.notes.append("The speed in that engine has not been measured, and its best settings may differ.")
    return commands
