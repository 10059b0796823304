"""`task=describe`: prints a config's components and estimated memory use, without loading weights."""

from pathlib import Path
from typing import Any

import yaml

from ..cache.groups import GroupSpec
from ..config.job import Job
from ..core.logits_settings import LEADING_PROCESSORS
from ..core.terminal import escape_control_characters
from ..prompts import count_samples, read_conversations
from ..tree import Choices, CompiledChoices
from ..tree.choices import sort_into_node_order
from .base import Task

LIBRARIES_BYTES = 700e6  # torch, the tokenizer and the back end, as benchmarks/memory.py measures them on a CPU


class Describe(Task):
    """Prints YAML, so that a script can read it too."""

    locks_output_dir = False

    def run(self, job: Job, output_dir: Path) -> None:
        target, stages = job.target, job.stages
        if job.config.prompts is not None:
            job.expected_requests = count_samples(read_conversations(job.config), job.config.n)
        device, backend, dtype = job.config.runtime.resolve_auto_settings(target.spec.stored_dtype)
        logits = target.generation_config.resolve_settings(stages.logits)
        report = {
            "model": {
                "path": target.checkpoint.path,
                "parameters": target.spec.parameter_count,
                "context": job.plan.capacity,
            },
            "runtime": {"device": str(device), "backend": backend, "dtype": dtype, "max_batch": job.plan.slot_count},
            **stages.describe_settings(),  # after job.plan, which configures the drafter
            "layer_groups": list(map(_describe_group, job.plan.groups, job.plan.pages)),
            "logits": [name for name in (*LEADING_PROCESSORS, *logits.order) if logits.uses_processor(name)],
            "memory_mb": _estimate_memory_mb(job),
        }
        text = yaml.safe_dump(report, sort_keys=False, allow_unicode=True)
        if isinstance(stages.tree, Choices):
            compiled = stages.tree.compiled
            tensors = {name: tensor.tolist() for name, tensor in vars(compiled).items()}
            tensors["total_paths"] = compiled.total_paths
            text += yaml.safe_dump({"tree_tensors": tensors}, sort_keys=False, default_flow_style=None, width=100)
            text += "tree_drawing: |\n" + "".join(f"  {line}\n" for line in _render_tree(compiled, stages.tree.choices))
        elif stages.tree.max_nodes:
            text += "tree_drawing: its shape changes every round\n"
        print(escape_control_characters(text), end="")


def _describe_group(group: GroupSpec, page_count: int) -> dict[str, Any]:
    retention = "a recurrent state" if group.recurrence else f"{group.window or 'all'} positions"
    return {"layers": len(group.layers), "keeps": retention, "pages": page_count}


def _estimate_memory_mb(job: Job) -> dict[str, Any]:
    usage = job.memory_planner.estimate_usage(job.plan)
    parts = {
        "weights": job.model_loader.weight_bytes,
        "cache_when_full": usage.cache,
        "drafter": usage.drafter,
        "buffers": usage.buffers,
        "logits_processing": usage.logits_processing,
        "kernel_workspace": usage.kernel_workspace,
        "libraries": LIBRARIES_BYTES,
    }
    parts |= {"total": sum(parts.values()), "reserve": job.memory_planner.reserve_bytes}
    return {name: round(size / 1e6, 1) for name, size in parts.items()}


def _render_tree(compiled: CompiledChoices, choices: list[tuple[int, ...]]) -> list[str]:
    parents, nodes = compiled.parents.tolist(), sort_into_node_order(choices)

    def render_subtree(node: int, indent: str) -> list[str]:
        children, lines = [child for child, parent in enumerate(parents) if parent == node], []
        for child in children:
            connector, child_indent = ("└─", "   ") if child == children[-1] else ("├─", "│  ")
            lines += [
                f"{indent}{connector} {child} {list(nodes[child])}",
                *render_subtree(child, indent + child_indent),
            ]
        return lines

    return ["0 root", *render_subtree(0, "")]
