"""The kernels that the first start compiles in two processes, before their first use."""

import sys

import torch

from ..tensors import Pages, Path, Ranked, ScoreThreshold, Sequences, Tree
from ..torch_ops.calibration import FEATURES_PER_SOURCE, CalibrationState
from ..torch_ops.recall import ENTRY_TOP_K, EXTRA_FEATURE_COUNT, MAX_MATCH_LENGTH, RecallState
from . import background, program
from .backend import create_backend
from .model import DTYPE_TAGS
from .target import TARGET

VOCABULARY_SIZE = 16


def start_precompilation(dtype: torch.dtype) -> None:
    if dtype in DTYPE_TAGS and (dtype != torch.float16 or TARGET.converts_float16):  # the back end rejects others
        background.start_compilation(DTYPE_TAGS[dtype].dtype, lambda: make_round_tasks(dtype))


def compile_in_subprocess(dtype_name: str) -> None:
    dtype = next(dtype for dtype, dtype_tag in DTYPE_TAGS.items() if dtype_tag.dtype.name == dtype_name)
    program.load_worker(DTYPE_TAGS[dtype].dtype)
    with open(sys.stdin.fileno(), "rb", buffering=0) as queue:
        background.run_queued_tasks(queue, make_round_tasks(dtype))


def make_round_tasks(dtype: torch.dtype) -> list[background.CompileTask]:
    """Calls on tiny tensors with the dtypes and memory layouts of a real round. They are valid in any order.

    The slowest to compile come first, so that both processes finish together.
    """

    def make_integers(*shape: int, value: int = 0) -> torch.Tensor:
        return torch.full(shape, value, dtype=torch.int32)

    backend = create_backend(device := torch.device("cpu"), dtype, thread_count=1)
    zero, one, logits, root = make_integers(1), make_integers(1, value=1), torch.zeros(1, VOCABULARY_SIZE), slice(0, 1)
    sequences = Sequences(make_integers(1, 8), one.clone(), one, make_integers(1, value=8))
    tree, path, candidates = (
        Tree.empty(1, 2, device),
        Path.empty(1, 2, device),
        Ranked.empty(1, 1, ENTRY_TOP_K, device=device),
    )
    draft = Tree.empty(1, 2, device)
    pool, pages = backend.model.allocate_pages(1, 2, 1, 2), Pages(make_integers(1, 1), one)
    key_masks, weights = torch.ones(2, MAX_MATCH_LENGTH, dtype=torch.bool), torch.zeros(1, 2 + EXTRA_FEATURE_COUNT)
    recall_state = RecallState.empty(zero, 2, VOCABULARY_SIZE, key_masks, torch.ones(2), weights)
    calibration = CalibrationState(
        *Ranked.empty(1, 2, 1, ENTRY_TOP_K, device=device), torch.zeros(1, FEATURES_PER_SOURCE + 1), zero
    )

    def call_recall_kernels() -> None:
        backend.recall.rank_candidates(recall_state, sequences, tree, root, 1)
        backend.recall.update_weights(recall_state, sequences, tree, path, 0.0)
        backend.recall.update_tables(
            recall_state, sequences, tree, zero, zero, Ranked.empty(1, ENTRY_TOP_K, device=device)
        )

    def call_calibration_kernels() -> None:
        backend.calibration.rank_candidates(calibration, root, 1)
        backend.calibration.update_weights(calibration, tree, 1, path, 0.0)

    def call_expansion_kernels() -> None:
        backend.tree.expand_level(sequences, tree, root, candidates, 1, ScoreThreshold(1))
        backend.tree.select_top_nodes(tree, 1, draft)

    return [  # kernels that share their helpers are one task, so that those compile once
        call_recall_kernels,
        call_calibration_kernels,
        call_expansion_kernels,
        lambda: (backend.logits.top_k(logits, 1), backend.logits.sample_tokens(logits, zero, zero, zero.long())),
        lambda: backend.model.commit_path(pool, pages, one, path, 1),
        lambda: backend.tree.find_accepted_path(tree, zero, zero, zero, path),
        lambda: backend.tree.build_rows(sequences, tree, zero, zero),
        lambda: backend.tree.commit_hidden_states(sequences, zero, path, torch.zeros(1, 1, 1), torch.zeros(1, 1, 1, 1)),
        lambda: backend.tree.init_roots(sequences, tree),
        lambda: backend.tree.append_path(sequences, path),
    ]
