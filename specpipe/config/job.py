"""`Job`: a validated config, and the stages, memory plan and pipelines built from it."""

from functools import cached_property
from typing import Any

import torch

from ..api.pipeline import Pipeline
from ..cache import CachePlan, CachePolicy
from ..core.errors import convert_validation_errors
from ..core.request import Options, draw_seed
from ..core.runtime import MemoryBudget, Runtime, get_free_memory
from ..drafter import Drafter
from ..engine.memory import MemoryPlanner, adapt_plan
from ..model.digests import hash_model_files
from ..model.info import ModelInfo, open_checkpoint
from ..model.loader.config import get_stored_dtype
from ..model.quantization import LINEAR_METHODS
from ..model.weights import Model, check_weights_fit, count_model_bytes, load_model
from ..runner.stages import Stages
from ..tree import TreeSpec
from ..verifier import Verifier
from .origin import Origin
from .parts import build_logits, build_part
from .settings import ModelSettings, Settings


class Config(Settings):
    runtime: Runtime


class ModelLoader:
    """Loads a model lazily. It has no per-request state, so the jobs of a sweep share one."""

    def __init__(self, settings: ModelSettings, runtime: Runtime) -> None:
        self.settings, self.runtime = settings, runtime
        self.linear_method = LINEAR_METHODS[runtime.weights]

    @cached_property
    def model_info(self) -> ModelInfo:
        path, revision = self.settings.path, self.settings.revision
        self.runtime.start_compilation(get_stored_dtype(open_checkpoint(path, revision).config))
        return ModelInfo(path, revision)

    @cached_property
    def file_digests(self) -> dict[str, str]:
        """Computed once, like `model`, so that they describe the weights that a sweep has loaded."""
        return hash_model_files(self.model_info)

    @cached_property
    def memory_budget(self) -> MemoryBudget:
        """The device memory that remains after the weights."""
        device, _, dtype_name = self.runtime.resolve_auto_settings(self.model_info.spec.stored_dtype)
        dtype = getattr(torch, dtype_name)
        return MemoryBudget(
            device, dtype, check_weights_fit(self.model_info, dtype, self.linear_method, get_free_memory(device))
        )

    @property
    def weight_bytes(self) -> int:
        """The expected size once loaded. `memory_budget` allows for 16 bits, since not every matrix packs into 12."""
        spec, dtype = self.model_info.spec, self.memory_budget.dtype
        size = count_model_bytes(spec, dtype, self.linear_method)
        backend_name = self.runtime.resolve_auto_settings(spec.stored_dtype)[1]
        if (backend_name, dtype) != ("numba", torch.bfloat16) or self.linear_method.is_quantized:
            return size
        from specpipe_kernels.numba_ops.target import TARGET

        return size * 12 // 16 if TARGET.packs_12_bit else size

    @cached_property
    def model(self) -> Model:
        backend = self.runtime.load_backend(self.model_info.spec.stored_dtype)
        return load_model(self.model_info, backend, self.linear_method)


class Job:
    """Validates all that needs no model on construction; the rest is loaded on first use."""

    def __init__(self, composed: dict[str, Any], default_seed: int | None = None, origin: Origin | None = None) -> None:
        self.composed, self.origin = composed, origin or Origin()
        with convert_validation_errors():
            self.config = Config.model_validate(composed | {"logits": build_logits(composed.get("logits"))})
        self.seed = next(seed for seed in (self.config.seed, default_seed, draw_seed()) if seed is not None)
        self.options = Options(**self.config.model_dump(include=set(Options.model_fields)))
        self.stages, self.model_loader = self.build_stages(), ModelLoader(self.config.model, self.config.runtime)
        self.expected_requests = 1  # concurrent requests; a task sets it before it reads `plan`
        self.tenant_count: int | None = None  # a server sets it, also before `plan`
        self.concurrent_stages: list[Stages] = []  # of coexisting pipelines; also set before `plan`

    def build_stages(
        self, drafter: Drafter | None = None, verifier: Verifier | None = None, tree: TreeSpec | None = None
    ) -> Stages:
        config = self.config
        return Stages(
            drafter or build_part("drafter", config.drafter, Drafter),
            tree or build_part("tree", config.tree, TreeSpec),
            verifier or build_part("verifier", config.verifier, Verifier),
            config.logits,
            build_part("cache", config.cache, CachePolicy),
        )

    @cached_property
    def target(self) -> ModelInfo:
        self.stages.validate_target(self.model_loader.model_info)
        return self.model_loader.model_info

    @property
    def memory_budget(self) -> MemoryBudget:
        return self.model_loader.memory_budget

    @cached_property
    def memory_planner(self) -> MemoryPlanner:
        for stages in self.concurrent_stages:
            stages.validate_target(self.target)
        _, backend_name, _ = self.config.runtime.resolve_auto_settings(self.target.spec.stored_dtype)
        pipelines = [self.stages, *self.concurrent_stages]
        return MemoryPlanner(self.target.spec, self.memory_budget, backend_name, pipelines, self.tenant_count)

    @cached_property
    def plan(self) -> CachePlan:
        slot_count = self.config.runtime.max_batch
        if slot_count == "auto":
            slot_count = self.memory_planner.choose_slot_count(self.expected_requests)
        return self.memory_planner.plan_cache(slot_count)

    @property
    def model(self) -> Model:
        _ = self.plan  # raises before any weights load if the job exceeds the memory budget
        return self.model_loader.model

    def build_pipeline(self, stages: Stages | None = None) -> Pipeline:
        """Return a warmed-up pipeline in its initial state. A job's pipelines share its weights and its plan."""
        stages = stages or self.stages
        stages.validate_target(self.target)  # a head can lower the tree limits
        plan = adapt_plan(self.plan, stages)
        pipeline = Pipeline(self.model, stages, self.options, self.seed, plan)
        pipeline.warm_up()
        return pipeline
