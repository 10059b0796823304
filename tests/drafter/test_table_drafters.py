from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specpipe import UserError
from specpipe.drafter.ngram_mod import HASH_MULTIPLIER, NgramSession, NgramTable
from specpipe.drafter.suffix_index import SEPARATOR, SuffixIndex
from support import (
    make_job,
    make_pipeline,
    random_tokens,
    read_lines,
    record_drafts,
    shared_vectors,
    write_lines,
    write_model,
)

DYNAMIC_TREE = "tree=dynamic", "tree.max_nodes=8"
OVERRIDES_BY_STORED_MODE = {
    "recall": DYNAMIC_TREE,
    "token_recycling": DYNAMIC_TREE,
    "suffix": DYNAMIC_TREE,
    "ngram_mod": (*DYNAMIC_TREE, "drafter.n=3"),
    "lookahead": ("drafter.window=4", "drafter.ngram=3", "drafter.guesses=4"),
}


def test_ngram_mod_matches_reference_vectors():
    vectors = shared_vectors("ngram_mod.json")
    for case in vectors["index_cases"]:
        assert [NgramTable(1, size).get_bucket_index(case["tokens"]) for size in vectors["sizes"]] == case["indexes"]
    for case in vectors["table_cases"]:
        table = NgramTable(case["n"], case["size"])
        assert table.size_bytes == case["size_bytes"]
        for op in case["ops"]:
            method = {"add": table.add_tokens, "get": table.get_token, "reset": table.clear_buckets}[op["op"]]
            result = method(*([op["tokens"]] if "tokens" in op else []))
            assert (result, table.used_count) == (op.get("result"), op["used"]), case["name"]
            if op["op"] == "add":
                assert table.buckets[op["index"]] == op["tokens"][-1]
    for case in vectors["drafter_cases"]:
        session = NgramSession(NgramTable(case["n"], case["size"]), case["n_min"], case["n_max"])
        for op in case["ops"]:
            if op["op"] == "begin":
                session.add_prompt(op["prompt"])
            elif op["op"] == "draft":
                draft = session.draft_chain([*op["history"], op["last_token"]])
                assert list(draft) == op["result"], case["name"]
            else:
                session.record_acceptance(op["accepted"], len(draft))
            assert session.table.used_count == op["used"], case["name"]


@given(st.lists(st.integers(0, 200_000), max_size=40), st.integers(1, 5), st.integers(1, 30))
def test_add_tokens_equals_sequential_ngram_insertion(tokens, n, size):
    table, expected = NgramTable(n, size), {}
    table.add_tokens(tokens)
    for end in range(n, len(tokens)):
        key_hash = sum(token * HASH_MULTIPLIER**power for power, token in enumerate(reversed(tokens[end - n : end])))
        expected[key_hash % 2**64 % size] = tokens[end]
    assert (table.buckets.tolist(), table.used_count) == (
        [expected.get(bucket, -1) for bucket in range(size)],
        len(expected),
    )


def test_ngram_mod_reports_its_table_and_resets(tiny):
    pipeline = make_pipeline(
        tiny, "mode=ngram_mod", "tree=chain", "drafter.n=1", "drafter.size=1000", "max_new_tokens=1"
    )
    pipeline.generate(token_ids=list(range(201)))
    state = pipeline.stages.drafter.describe_settings()
    assert (state["used"], state["size_bytes"], state["occupancy"]) == (200, 4000, 0.2)
    pipeline.generate(token_ids=list(range(255, 0, -1)))
    pipeline.generate(token_ids=list(range(200)), max_new_tokens=20)
    assert pipeline.stages.drafter.describe_settings()["resets"] == {"occupancy": 1, "low_acceptance": 1}


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=90), max_size=3), st.lists(st.integers(0, 3), min_size=1)
)
def test_suffix_index_finds_longest_match(documents, query):
    index, max_length = SuffixIndex(6), 0
    for document in documents:
        index.add_tokens([*document, SEPARATOR])
        for end in range(1, len(document)):
            lengths = range(1, min(end, len(query), 6) + 1)
            max_length = max([max_length, *(n for n in lengths if document[end - n : end] == query[-n:])])
    occurrences, text = index.find_occurrences(query, 2), [SEPARATOR] * 7 + list(index.tokens)
    assert max((length for length, _, _ in occurrences), default=0) == max_length
    for length, position, continuation in occurrences:
        assert text[position - length : position + 2] == query[-length:] + continuation


def test_suffix_index_evicts_above_capacity():
    index = SuffixIndex(4, capacity=100)
    for start in range(0, 1000, 10):
        index.add_tokens(range(start, start + 10))
    assert len(index.tokens) <= 100
    assert (index.find_occurrences([5], 1), index.find_occurrences([989, 990], 1)[0][2]) == ([], [991])


def get_first_draft(tiny, prompt, root, *overrides):
    pipeline = make_pipeline(tiny, "tree=dynamic", *overrides)
    drafts = record_drafts(pipeline)
    pipeline.generate(token_ids=prompt, logits={"logit_bias": {root: 99.0}}, max_new_tokens=30)
    return drafts[0]


def test_suffix_ranks_by_count_and_limits_depth_to_match_length(tiny):
    prompt = [1, 2, 5, 6, 7, 90, 1, 2, 3, 4, 8, 91, 1, 2, 3, 4, 9, 92, 1]
    assert get_first_draft(tiny, prompt, 2, "mode=suffix") == [(3,), (3, 4), (5,), (5, 6)]
    assert get_first_draft(tiny, prompt, 2, "mode=suffix", "drafter.min_prob=0.5") == [(3,), (3, 4)]
    assert get_first_draft(tiny, prompt, 2, "mode=prompt_lookup")[-1] == tuple(prompt[2:12])


@pytest.mark.parametrize("name", ["c.txt", "c.JSONL"])
def test_suffix_drafts_from_a_corpus(tiny, tmp_path, name):
    (tmp_path / name).write_text("abcdefg" if name == "c.txt" else '\ufeff{"text": "abcde"}\r\n\r\n{"text": "fg"}')
    draft = get_first_draft(tiny, [64, 65], 66, "mode=suffix", f"drafter.corpus={tmp_path / name}")
    assert draft[-1] == ((67, 68, 69) if name == "c.txt" else (67, 68))


def test_token_recycling_proposes_latest_target_top_k(tiny):
    pipeline = make_pipeline(tiny, "mode=token_recycling", "tree=token_recycling", "tree.max_depth=1")
    drafts, prompt = record_drafts(pipeline), [5, 9, 5, 7]
    pipeline.generate(token_ids=prompt, max_new_tokens=1)
    pipeline.generate(token_ids=[7, 3, 1], logits={"logit_bias": {7: 99.0}}, max_new_tokens=3)
    top = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([prompt])).logits[0, -1].topk(8).indices
    assert drafts[0] == [(token,) for token in top.tolist()]


def test_lookahead_runs_jacobi_iterations_and_never_accepts_its_window(tiny):
    reference, prompt = AutoModelForCausalLM.from_pretrained(tiny), random_tokens(9)
    overrides = "drafter.window=3", "drafter.ngram=4", "drafter.guesses=2", "drafter.pool_from_prompt=false"
    pipeline = make_pipeline(tiny, "mode=lookahead", *overrides)
    drafter, stream = pipeline.stages.drafter, pipeline.stream(token_ids=prompt, max_new_tokens=9)
    pipeline.step()
    for _ in range(3):
        text, window = prompt + stream.result.token_ids, [list(row) for row in drafter.windows[0]]
        window[0][0] = text[-1]
        inputs = [text + window[0][1 : column + 1] + [row[column] for row in window[1:]] for column in range(3)]
        predicted = [int(reference(torch.tensor([tokens])).logits[0, -1].argmax()) for tokens in inputs]
        pipeline.step()
        assert drafter.windows[0] == [*window[1:], predicted]
        assert set(zip(*window, predicted, strict=True)) <= set(map(tuple, drafter.export_tensors()["ngrams"].tolist()))
    assert pipeline.stages.tree.max_nodes == (3 + 2) * 3 - 1
    assert stream.result.drafted <= 2 * 3 * 2


def test_lookahead_pool_keeps_latest_continuations(tiny):
    sizes = "tree=lookahead", "mode=lookahead", "drafter.window=1", "drafter.ngram=3", "drafter.guesses=2"
    pipeline = make_pipeline(tiny, *sizes)
    drafts = record_drafts(pipeline)
    pipeline.generate(
        token_ids=[1, 2, 3, 1, 4, 5, 1, 2, 3, 1, 2, 6], logits={"logit_bias": {1: 99.0}}, max_new_tokens=9
    )
    assert drafts[0] == [(2,), (2, 6), (2, 3)]


@pytest.mark.parametrize(("memory_bound_rows", "sizes"), [(1, (1, 2, 3)), (12, (2, 3, 4)), (200, (15, 5, 15))])
def test_lookahead_default_sizes_follow_cost_curve(tiny, tmp_path, memory_bound_rows, sizes):
    curve = write_lines(
        tmp_path / "curve.json", [{"rows": [memory_bound_rows, memory_bound_rows + 1], "seconds": [1.0, 9.0]}]
    )
    assert make_pipeline(tiny, "mode=lookahead", f"tree.cost_curve={curve}").stages.drafter.sizes == sizes


@pytest.mark.parametrize("mode", OVERRIDES_BY_STORED_MODE)
def test_state_is_shared_between_requests_only_with_memory_run(tiny, mode):
    def count_rounds(memory):
        pipeline = make_pipeline(
            tiny, f"mode={mode}", *OVERRIDES_BY_STORED_MODE[mode], f"drafter.memory={memory}", "max_new_tokens=90"
        )
        return [pipeline.generate(token_ids=random_tokens(9)).rounds for _ in range(2)]

    (first, second), isolated = count_rounds("run"), count_rounds("request")
    assert second < first
    assert isolated[0] == isolated[1]


@pytest.mark.parametrize("mode", OVERRIDES_BY_STORED_MODE)
def test_loaded_state_drafts_like_live_state(command, mode):
    arguments = f"mode={mode}", *OVERRIDES_BY_STORED_MODE[mode], "max_new_tokens=90"
    write_lines("p.jsonl", [{"prompt": "a"}] * 2)
    command(*arguments, "prompts=p.jsonl", "output_dir=live", "runtime.max_batch=1")
    assert not list(Path().rglob("*.safetensors"))
    command(*arguments, "prompt=a", "drafter.save_memory=saved/m.safetensors")
    command(*arguments, "prompt=a", "drafter.load_memory=saved/m.safetensors", "output_dir=loaded")
    (first, second), (loaded,) = read_lines("live/results.jsonl"), read_lines("loaded/results.jsonl")
    assert abs(loaded["rounds"] - second["rounds"]) <= 1
    assert loaded["rounds"] < first["rounds"]


def test_resumed_run_keeps_saved_state(command):
    arguments = "prompt=a", "mode=suffix", "drafter.save_memory=m", "output_dir=out"
    command(*arguments)
    saved = load_file("m")["tokens"].tolist()
    assert command(*arguments)[0] == 0
    assert load_file("m")["tokens"].tolist() == saved != []


def test_incompatible_state_file_is_rejected(tiny, tmp_path):
    path, pipeline = tmp_path / "m.safetensors", make_pipeline(tiny, *DYNAMIC_TREE)
    pipeline.generate("a", max_new_tokens=5)
    pipeline.save_memory(path)
    with pytest.raises(UserError, match="saved with drafter=Recall, expected Suffix"):
        make_pipeline(tiny, "mode=suffix", f"drafter.load_memory={path}")
    with pytest.raises(UserError, match="saved with vocabulary=259, expected 300"):
        make_pipeline(write_model(tmp_path / "other", vocab_size=300), f"drafter.load_memory={path}")
    with pytest.raises(UserError, match=r"save_memory.*is not a drafter state file"):
        make_job(tiny, f"drafter.save_memory={tiny / 'model.safetensors'}")
    with safe_open(path, "pt") as stored:
        tensors, header = load_file(path), stored.metadata()
    save_file(tensors | {"tokens": tensors["tokens"] + 10**6}, tmp_path / "bad", header)
    with pytest.raises(UserError, match=r"load_memory: .*tensor 'tokens' has a value outside \[-1, 259\)"):
        make_pipeline(tiny, f"drafter.load_memory={tmp_path / 'bad'}")


def test_merged_drafters_fill_one_tree(tiny):
    sources = "drafter=merged", "+drafter@drafter.sources.a=prompt_lookup", "+drafter@drafter.sources.b=supplied"
    pipeline = make_pipeline(tiny, *sources, "tree=dynamic", "tree.max_depth=2")
    drafts = record_drafts(pipeline)
    pipeline.generate(
        token_ids=[1, 2, 3], draft_token_ids=[1, 2, 9], logits={"logit_bias": {1: 99.0}}, max_new_tokens=9
    )
    assert sorted(drafts[0]) == [(2,), (2, 3), (2, 9)]


@pytest.mark.parametrize("is_repetitive", [False, True])
def test_lookahead_with_auto_sizes_spends_rows_only_where_they_pay(tiny_of, tmp_path, is_repetitive):
    """The cost of each pass is read from the curve, so the comparison is exact."""
    (curve := tmp_path / "curve.json").write_text('{"rows": [1, 8, 64], "seconds": [1.0, 1.3, 6.0]}')
    pipeline = make_pipeline(tiny_of("llama"), "mode=lookahead", f"tree.cost_curve={curve}", "max_new_tokens=600")
    tree, row_counts = pipeline.stages.tree, []
    build_draft = tree.build_draft
    tree.build_draft = lambda: (draft := build_draft(), row_counts.append(sum(draft.sizes)))[0]
    logits = {"logit_bias": {7: 99.0}} if is_repetitive else {"temperature": 100.0}
    pipeline.generate(token_ids=random_tokens(200), seed=0, logits=logits)
    speedup = 599 / tree.curve.interpolate_seconds(64)[row_counts].sum()
    assert speedup > (1.5 if is_repetitive else 0.98)
