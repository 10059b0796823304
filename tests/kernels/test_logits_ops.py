import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from specpipe_kernels.tensors import NO_TOKEN, History, pack_mask
from specpipe_kernels.torch_ops.logits import GREEDY, SamplingParams
from support import GPU, TUNED_NAMES, backend

pytestmark = pytest.mark.parametrize("backend_name", ["torch", *TUNED_NAMES])


def create_random_logits(rows=5, size=4999):
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(0)) * 4


def apply_filter(backend_name, op, logits, values):
    return apply_sampling_params(backend_name, logits, **{op: values})


def apply_sampling_params(backend_name, logits, **settings):
    """Row r uses slot len(logits) - 1 - r."""
    logits = logits.to(backend(backend_name).device, copy=True)
    slots = torch.arange(len(logits), dtype=torch.int32, device=logits.device).flip(0)
    params = SamplingParams(
        **{key: torch.tensor(values[::-1], device=logits.device) for key, values in settings.items()}
    )
    backend(backend_name).logits.apply_sampling_params(logits, slots, params)
    return logits.cpu()


def sample_tokens(backend_name, logits, seeds, positions):
    slots = torch.arange(len(logits), dtype=torch.int32)
    arguments = logits, slots, torch.tensor(positions, dtype=torch.int32), torch.tensor(seeds)
    return (
        backend(backend_name).logits.sample_tokens(*(part.to(backend(backend_name).device) for part in arguments)).cpu()
    )


def test_top_k_returns_probabilities(backend_name):
    logits = create_random_logits()
    ranked = backend(backend_name).logits.top_k(logits.to(backend(backend_name).device), 8)
    probs, tokens = logits.double().softmax(1).sort(descending=True)
    assert ranked.tokens.tolist() == tokens[:, :8].tolist()
    torch.testing.assert_close(ranked.probs.cpu(), probs[:, :8].float())


def test_filters_match_transformers(backend_name):
    logits, ks, ps = create_random_logits(), [1, 7, 50, 0, 9999], [0.0, 0.3, 0.9, 0.99, 1.0]
    by_count, by_mass = apply_filter(backend_name, "top_k", logits, ks), apply_filter(backend_name, "top_p", logits, ps)
    for row, (k, p) in enumerate(zip(ks, ps, strict=True)):
        assert torch.equal(by_count[row], TopKLogitsWarper(k or 9999)(None, logits[None, row])[0])
        assert torch.equal(by_mass[row].double(), TopPLogitsWarper(p)(None, logits[None, row].double())[0])


def test_fused_filters_match_sequential_transformers_warpers(backend_name):
    logits = create_random_logits(4, 9001)
    settings = {"temperature": [2.0, 0.5, 1.0, 4.0], "top_k": [50, 0, 8500, 0]}
    settings |= {"top_p": [0.8, 0.95, 1.0, 0.7], "min_p": [0.0, 1e-3, 0.0, 0.0]}
    for row, (processed, temperature, k, p, min_p) in enumerate(
        zip(apply_sampling_params(backend_name, logits, **settings), *settings.values(), strict=True)
    ):
        expected = logits[None, row].double() / temperature
        for warper in TopKLogitsWarper(k or 9999), TopPLogitsWarper(p), MinPLogitsWarper(min_p):
            expected = warper(None, expected)
        assert torch.equal(processed.isfinite(), expected[0].isfinite())
        torch.testing.assert_close(processed.softmax(0), expected[0].softmax(0).float())


def test_filters_keep_ties_and_accept_masked_rows(backend_name):
    logits = torch.tensor([[0.0, -torch.inf, -0.0, 1.0, -2.0, -torch.inf]])
    assert apply_filter(backend_name, "top_k", logits, [2]).isfinite().tolist() == [
        [True, False, True, True, False, False]
    ]
    assert torch.equal(apply_filter(backend_name, "top_k", logits, [5]), logits)
    assert apply_filter(backend_name, "top_p", logits, [0.6]).isfinite().tolist() == [
        [True, False, True, True, False, False]
    ]


def test_greedy_returns_first_argmax_and_no_token_for_non_finite_rows(backend_name):
    logits = torch.zeros(5, 37)
    logits[0, [20, 36]], logits[1], logits[2, 5], logits[3, 36], logits[4, 7] = (
        1,
        -torch.inf,
        torch.nan,
        torch.inf,
        1e30,
    )
    for seed in GREEDY, 3:
        assert sample_tokens(backend_name, logits, [seed] * 5, [0] * 5)[1:].tolist() == [NO_TOKEN] * 3 + [7]
    assert sample_tokens(backend_name, logits, [GREEDY] * 5, [0] * 5)[0] == 20


def test_all_back_ends_sample_identical_tokens(backend_name):
    logits, seeds, positions = create_random_logits(40) / 2, [0, 2**63 - 1, 5, 5] * 10, list(range(40))
    sampled_tokens = sample_tokens(backend_name, logits, seeds, positions)
    assert sampled_tokens.tolist() == [
        sample_tokens("numba", logits[None, i], [seeds[i]], [i]).item() for i in range(40)
    ]
    assert (sampled_tokens != logits.argmax(1)).sum() > 20


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_sampled_tokens_follow_distribution(backend_name, varied):
    count, probs = 150 if backend_name == "triton" and not GPU else 40_000, torch.tensor([0.5, 0.25, 0.15, 0.07, 0.03])
    counters = [list(range(count)), [7] * count]
    sampled_tokens = sample_tokens(
        backend_name, probs.log().repeat(count, 1), *(counters if varied == "seed" else counters[::-1])
    )
    chi_square = ((sampled_tokens.bincount(minlength=5) - count * probs).square() / (count * probs)).sum()
    assert chi_square < 18.5  # the 99.9% point at 4 degrees of freedom


def test_penalties_and_sequence_bias_match_transformers(backend_name):
    device, ops, logits = backend(backend_name).device, backend(backend_name).logits, create_random_logits(3, 12)
    histories, slots = [[3, 5, 5, 11, 7], [11, 0, 3], [4]], [1, 1, 0]

    def to_device(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    history = History(
        to_device([tokens + [NO_TOKEN] * (6 - len(tokens)) for tokens in histories]), to_device([5, 3, 1])
    )
    penalized, biased = logits.to(device, copy=True), logits.to(device, copy=True)
    penalties = to_device([[1, 0, 0], [1.5, 0.25, 0.5]], torch.float32)
    ops.apply_penalties(penalized, to_device(slots), history, to_device([0, 1]), penalties)
    token_sequences = to_device([[[9, 4, 4], [2, 4, -1], [-1, -1, -1]], [[1, 7, 11], [6, 3, 0], [8, -1, -1]]])
    biases = to_device([[-9, -torch.inf, 0], [2, 3, 4]], torch.float32)
    ops.apply_sequence_bias(biased, to_device(slots), history, token_sequences, biases, to_device([9, 5]))

    for row, tokens in enumerate(histories[:2]):
        counts = torch.tensor(tokens[1:]).bincount(minlength=12)
        expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([tokens[1:]]), logits[None, row])[0]
        torch.testing.assert_close(penalized[row].cpu(), expected - 0.25 * (counts > 0) - 0.5 * counts)
    assert torch.equal(penalized[2].cpu(), logits[2])
    logits[1, 6], logits[1, 8], logits[2, 2] = logits[1, 6] + 3, logits[1, 8] + 4, -torch.inf  # row 0 is past its limit
    assert torch.equal(biased.cpu(), logits)


def test_temperature_min_p_and_bitmask_match_reference(backend_name):
    logits, is_allowed = create_random_logits(2, 70), torch.arange(70) % 3 == 1
    torch.testing.assert_close(
        apply_filter(backend_name, "temperature", logits, [0.5, 1.0]).softmax(1)[0], (2 * logits[0]).softmax(0)
    )
    assert torch.equal(apply_filter(backend_name, "temperature", logits, [0.5, 1.0])[1], logits[1])
    assert torch.equal(apply_filter(backend_name, "min_p", logits, [0.01, 0.01]), MinPLogitsWarper(0.01)(None, logits))
    row = logits[0].to(backend(backend_name).device, copy=True)
    backend(backend_name).logits.apply_token_bitmask(row, pack_mask(is_allowed).to(row.device))
    assert torch.equal(row.cpu(), logits[0].masked_fill(~is_allowed, -torch.inf))
