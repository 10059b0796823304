"""The batch that stages receive: `BatchState` plus the target model and its cache plan."""

from ..cache import CachePlan
from ..core.batch import BatchState
from .weights import Model


class Batch(BatchState):
    def __init__(self, model: Model, plan: CachePlan, max_depth: int) -> None:
        super().__init__(model.backend, plan.slot_count, plan.capacity, max_depth)
        self.model, self.plan = model, plan
