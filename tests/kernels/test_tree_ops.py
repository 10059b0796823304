"""The tree and recall ops, against pure Python references and against each other."""

import heapq
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specpipe.core.draft import create_layout
from specpipe_kernels.tensors import NO_TOKEN, Path, Ranked, ScoreThreshold, Sequences, Tree, unpack_mask
from specpipe_kernels.torch_ops.recall import ENTRY_TOP_K, EXTRA_FEATURE_COUNT, MAX_MATCH_LENGTH, RecallState
from support import GPU, TUNED_NAMES, FromHost, backend, needs_triton

CPU = torch.device("cpu")


def to_int32(values):
    return torch.tensor(values, dtype=torch.int32)


def make_sequences(texts, remaining_tokens):
    tokens = to_int32([text + [3] * (120 - len(text)) for text in texts])
    lengths = to_int32([len(text) for text in texts])
    return Sequences(tokens, lengths, lengths // 2, lengths + to_int32(remaining_tokens) + 1)


def get_path_nodes(tree, slot, node):
    return (*get_path_nodes(tree, slot, tree.parents[slot, node]), int(node)) if node else (0,)


def get_path_tokens(tree, slot, node):
    return tuple(tree.tokens[slot, list(get_path_nodes(tree, slot, node))].tolist())


def build_draft(ops, sequences, rank_level, node_count, depth, min_score=0.0):
    slot_count = len(sequences.lengths)
    expanded, draft, level = (
        Tree.empty(slot_count, 1 + node_count * depth, CPU),
        Tree.empty(slot_count, 1 + node_count, CPU),
        slice(0, 1),
    )
    ops.init_roots(sequences, expanded)
    for _ in range(depth):
        used_count = int(
            ops.expand_level(
                sequences,
                expanded,
                level,
                rank_level(expanded, level),
                node_count,
                ScoreThreshold(node_count, min_score),
            )
        )
        level = slice(level.stop, level.stop + max(used_count, 1))
    ops.select_top_nodes(expanded, level.stop, draft)
    return draft


@pytest.mark.parametrize("backend_name", ["torch", "numba"])
@given(
    seed=st.integers(0, 999),
    node_count=st.integers(1, 40),
    depth=st.integers(1, 6),
    min_score=st.sampled_from([0.0, 0.05]),
)
def test_level_expansion_matches_best_first_search_and_finds_accepted_path(
    backend_name, seed, node_count, depth, min_score
):
    check_tree_expansion(backend_name, seed, node_count, depth, min_score)


@needs_triton
@pytest.mark.parametrize("case", [(0, 1, 1, 0.0), (1, 6, 5, 0.05), (3, 35, 4, 0.0)])
def test_level_expansion_on_triton(case):
    check_tree_expansion("triton", *case)


def check_tree_expansion(backend_name, seed, node_count, depth, min_score):
    def get_candidates(path):
        generator = random.Random(str((seed, path)))
        return generator.sample(range(9), 3), sorted((generator.random() ** 2 for _ in range(3)), reverse=True)

    def rank_level(tree, level):
        rows = [
            [
                get_candidates(get_path_tokens(tree, slot, node) if tree.scores[slot, node] else ())
                for node in range(level.start, level.stop)
            ]
            for slot in range(3)
        ]
        return Ranked(
            to_int32([[o[0] for o in row] for row in rows]), torch.tensor([[o[1] for o in row] for row in rows])
        )

    ops, remaining_tokens, sequences = (
        FromHost(backend_name, "tree"),
        [50, 0, 2],
        make_sequences([[1, 2], [], [5]], [50, 0, 2]),
    )
    draft = build_draft(ops, sequences, rank_level, node_count, depth, min_score)
    sizes = (draft.scores > 0).sum(1).tolist()
    for slot, root in (0, 2), (2, 5):
        heap, expected = [(-1.0, (root,))], []
        while heap and len(expected) <= node_count:
            score, path = heapq.heappop(heap)
            expected.append(path)
            for token, prob in zip(*get_candidates(path), strict=True):
                if len(path) <= min(depth, remaining_tokens[slot]) and -score * prob > min_score:
                    heapq.heappush(heap, (score * prob, (*path, token)))
        assert [get_path_tokens(draft, slot, node) for node in range(sizes[slot])] == expected
        for node in range(sizes[slot]):
            assert tuple(unpack_mask(draft.mask[slot, node]).nonzero()[:, 0].tolist()) == get_path_nodes(
                draft, slot, node
            )
            assert draft.depths[slot, node] == len(expected[node]) - 1
    assert sizes[1] == 0

    layout, path = create_layout(tuple(sizes), CPU), Path.empty(3, depth + 1, CPU)
    paths = [get_path_tokens(draft, slot, node) for slot, node in zip(layout.slots, layout.nodes, strict=True)]
    assert ops.build_rows(sequences, draft, layout.slots, layout.nodes).positions.tolist() == [
        len(p) - (p[0] == 5) for p in paths
    ]
    history = ops.build_history(sequences, draft, layout.slots, layout.nodes, 2 + depth)
    texts = [[1, *p] if p[0] == 2 else list(p) for p in paths]
    assert history.tokens.tolist() == [text + [NO_TOKEN] * (2 + depth - len(text)) for text in texts]
    assert history.lengths.tolist() == list(map(len, texts))
    sampled_tokens = [get_candidates(p)[0][(seed + len(p)) % 3 // 2] for p in paths]
    ops.find_accepted_path(draft, layout.starts, layout.sizes, to_int32(sampled_tokens), path)
    ops.append_path(sequences, path)
    for slot, text, accepted in (0, [1], (2,)), (2, [], (5,)):
        while accepted in paths:
            accepted = (*accepted, sampled_tokens[paths.index(accepted)])
        assert sequences.tokens[slot, : sequences.lengths[slot]].tolist() == [*text, *accepted]
    assert sequences.lengths[1] == 0


@pytest.mark.parametrize("backend_name", ["torch", *TUNED_NAMES])
def test_commit_hidden_states_writes_ring_buffer_and_skips_idle_slot(backend_name):
    sequences, ring_buffers = make_sequences([[1] * 4, [1], [1] * 2], [9, 9, 9]), torch.full((1, 3, 4, 1), -1.0)
    path = Path(to_int32([[0, 2, 0], [0, 0, 0], [0, 0, 0]]), None, to_int32([2, 0, 1]))
    rows = torch.arange(5.0).view(1, 5, 1)
    FromHost(backend_name, "tree").commit_hidden_states(
        sequences, to_int32([0, 3, 3]), path._replace(tokens=path.nodes), rows, ring_buffers
    )
    assert ring_buffers[0, ..., 0].tolist() == [[2, -1, -1, 0], [-1, -1, -1, -1], [-1, 3, -1, -1]]


def make_recall_state(weight_sets, bucket_count=1 << 10):
    key_masks = torch.tensor(
        [[offset in offsets for offset in range(MAX_MATCH_LENGTH)] for offsets in ((0,), (0, 1), (1, 2))]
    )
    weights = torch.linspace(1, -0.5, 3 + EXTRA_FEATURE_COUNT).repeat(max(weight_sets) + 1, 1)
    return RecallState.empty(to_int32(weight_sets), bucket_count, 30, key_masks, torch.tensor([0.1, 1.0, 0.4]), weights)


@given(seed=st.integers(0, 999), weight_sets=st.sampled_from([[0, 0], [0, 1]]), bucket_count=st.sampled_from([8, 1024]))
def test_recall_kernels_match_the_reference(seed, weight_sets, bucket_count):
    check_recall("numba", seed, weight_sets, bucket_count, 6)


@needs_triton
@pytest.mark.parametrize("case", [(29, [0, 0], 8), (0, [0, 1], 1024)])
def test_recall_on_triton(case, monkeypatch):
    monkeypatch.setattr(
        "specpipe_kernels.triton_ops.recall.MAX_MATCH_BUFFER_SIZE", 3 * 120
    )  # fewer programs than nodes
    check_recall("triton", *case, 6 if GPU else 2)


@needs_triton
def test_recall_on_triton_in_a_long_text_with_many_matches():
    torch.manual_seed(0)
    sequences = Sequences(torch.randint(29, (1, 2300), dtype=torch.int32), *to_int32([[2200], [1000], [2300]]))
    root, state = Tree.empty(1, 1, CPU), make_recall_state([0])
    backend("torch").tree.init_roots(sequences, root)
    torch.testing.assert_close(
        *(
            FromHost(backend_name, "recall").rank_candidates(state, sequences, root, slice(0, 1), 9)
            for backend_name in ("triton", "torch")
        )
    )


def check_recall(backend_name, seed, weight_sets, bucket_count, round_count):
    torch.manual_seed(seed)
    pattern = torch.randint(12, (7,)).tolist()
    sequences = make_sequences([pattern * 6, torch.randint(4, (1 + seed % 30,)).tolist()], [50, 50])
    ops, trees, path = (
        [backend("torch").recall, FromHost(backend_name, "recall")],
        backend("numba").tree,
        Path.empty(2, 4, CPU),
    )
    states = [make_recall_state(weight_sets, bucket_count), make_recall_state(weight_sets, bucket_count)]

    def rank_level(tree, level):
        expected, actual = (
            op.rank_candidates(state, sequences, tree, level, 32) for op, state in zip(ops, states, strict=True)
        )
        torch.testing.assert_close(actual.probs, expected.probs, atol=1e-5, rtol=1e-4)
        assert torch.equal(actual.tokens.sort().values, expected.tokens.sort().values)
        assert torch.equal(actual.tokens == NO_TOKEN, actual.probs == 0)
        return actual

    for _ in range(round_count):
        draft = build_draft(trees, sequences, rank_level, 5, 3)
        layout = create_layout(tuple((draft.scores > 0).sum(1).tolist()), CPU)
        logits = torch.randn(len(layout.nodes) + 2, 14) * 2
        top = backend("torch").logits.top_k(logits, ENTRY_TOP_K)
        trees.find_accepted_path(draft, layout.starts, layout.sizes, top.tokens[:, 0].contiguous(), path)
        slots, nodes = torch.cat([layout.slots, to_int32([0, 0])]), torch.cat([layout.nodes, to_int32([-1, -9])])
        for op, state in zip(ops, states, strict=True):
            op.update_weights(state, sequences, draft, path, 0.05)
            op.update_tables(state, sequences, draft, slots, nodes, top)
        trees.append_path(sequences, path)
        torch.testing.assert_close(*states, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("backend_name", ["torch", *TUNED_NAMES])
def test_recall_tables_store_running_average(backend_name):
    ops, state, sequences, root = (
        FromHost(backend_name, "recall"),
        make_recall_state([0]),
        make_sequences([[4]], [9]),
        Tree.empty(1, 1, CPU),
    )
    FromHost(backend_name, "tree").init_roots(sequences, root)
    for tokens, probs in ([7, 8], [0.8, 0.2]), ([8, 9], [0.9, 0.1]):
        ops.update_tables(
            state, sequences, root, to_int32([0]), to_int32([0]), Ranked(to_int32([tokens]), torch.tensor([probs]))
        )
    averaged, latest = (state.keys[0, source] != 0 for source in (0, 1))
    assert state.tokens[0, 0, averaged][0, :4].tolist() == [8, 7, 9, NO_TOKEN]
    assert state.probs[0, 0, averaged][0, :3].tolist() == pytest.approx([0.55, 0.4, 0.05])
    assert state.tokens[0, 1, latest][0, :3].tolist() == [8, 9, NO_TOKEN]
    assert ops.rank_candidates(state, sequences, root, slice(0, 1), 4).tokens.tolist() == [[[8, 7, 9, NO_TOKEN]]]


@needs_triton
@pytest.mark.skipif(GPU, reason="on a GPU, compute-sanitizer checks bounds")
def test_interpreter_detects_out_of_bounds_access():
    with pytest.raises(Exception, match="out of bounds"):
        backend("triton").tree.init_roots(make_sequences([[1]], [9]), Tree.empty(9, 1, CPU))
