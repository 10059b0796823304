import math

import pytest
import torch

from specpipe_kernels.tensors import NO_TOKEN, Path, Tree, pack_mask
from specpipe_kernels.torch_ops.calibration import CalibrationState
from support import TUNED_NAMES, FromHost

TOKENS, PARENTS = [9, 1, 2, 3, 1, NO_TOKEN], [-1, 0, 0, 2, 3, -1]


def create_random_state():
    torch.manual_seed(0)
    tokens = torch.rand(2, 6, 2, 7).argsort(3)[..., :4].int().contiguous()
    probs = (3 * torch.randn(2, 6, 2, 5)).softmax(3)[..., :4].contiguous()
    tokens[0, 2, 1], probs[1, 0, 0, 2:] = NO_TOKEN, torch.nan
    return CalibrationState(tokens, probs, torch.randn(3, 5), torch.tensor([2, 0], dtype=torch.int32))


def compute_expected_probs(state, weights, slot, node):
    """Return the probability of each token; the key None is "no candidate"."""
    sources = [
        {token: prob for token, prob in zip(tokens, probs, strict=True) if token != NO_TOKEN and prob > 0}
        for tokens, probs in zip(state.tokens[slot, node].tolist(), state.probs[slot, node].tolist(), strict=True)
    ]
    scores = {None: torch.zeros(())}
    for token in {token for candidates in sources for token in candidates}:
        features = []
        for candidates in sources:
            support, residual = max(candidates.get(token, 0), 1e-3), max(1 - sum(candidates.values()), 1e-3)
            features += [1 - math.log(support, 1e-3), math.log(residual, 1e-3)]
        scores[token] = weights[state.weight_sets[slot]] @ torch.tensor([*features, 1.0])
    return dict(zip(scores, torch.stack(list(scores.values())).softmax(0), strict=True))


@pytest.mark.parametrize("backend_name", ["torch", *TUNED_NAMES])
def test_candidates_are_ranked_by_acceptance_probability(backend_name):
    state = create_random_state()
    candidates = FromHost(backend_name, "calibration").rank_candidates(state, slice(0, 3), 12)
    for slot, node in (0, 0), (0, 2), (1, 0):
        expected = compute_expected_probs(state, state.weights, slot, node)
        expected_tokens = sorted(expected.keys() - {None}, key=expected.get, reverse=True)
        assert candidates.tokens[slot, node].tolist() == expected_tokens + [NO_TOKEN] * (12 - len(expected_tokens))
        assert candidates.probs[slot, node, : len(expected_tokens)].tolist() == pytest.approx(
            [float(expected[t]) for t in expected_tokens], abs=1e-5
        )


@pytest.mark.parametrize("backend_name", ["torch", *TUNED_NAMES])
def test_weight_update_matches_autograd_of_log_likelihood(backend_name):
    state, tree = create_random_state(), Tree.empty(2, 6, torch.device("cpu"))
    is_ancestor = torch.eye(6, dtype=torch.bool)
    for node, parent in enumerate(PARENTS):
        is_ancestor[node] |= is_ancestor[parent] & (parent >= 0)
    tree.tokens[:], tree.parents[:], tree.depths[:] = (
        torch.tensor(TOKENS),
        torch.tensor(PARENTS),
        is_ancestor.sum(1) - 1,
    )
    tree.mask[:] = pack_mask(is_ancestor)
    emitted = torch.tensor([[2, 3, 1, 5], [1, 8, NO_TOKEN, NO_TOKEN]], dtype=torch.int32)
    weights = state.weights.clone().requires_grad_()
    steps = (0, 0, 2), (0, 2, 3), (0, 3, 1), (1, 0, 1), (1, 1, 8)  # node 4 was not expanded
    likelihoods = (compute_expected_probs(state, weights, slot, node) for slot, node, _ in steps)
    sum(probs.get(token, probs[None]).log() for probs, (*_, token) in zip(likelihoods, steps, strict=True)).backward()
    FromHost(backend_name, "calibration").update_weights(
        state, tree, 4, Path(emitted * 0, emitted, torch.tensor([4, 2]).int()), 0.1
    )
    torch.testing.assert_close(state.weights, weights.detach() + 0.1 * weights.grad, atol=1e-5, rtol=0)
