import json
import re
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from specpipe import Request, UserError
from specpipe.core.logits_settings import RepetitionNgram
from specpipe.logits.repetition import RepetitionStop
from support import EOS, Oracle, make_pipeline, random_tokens, read_lines, record_drafts, shared_vectors, write_lines

PROMPT = random_tokens(12)
SCHEMA = {
    "type": "object",
    "properties": {"verdict": {"enum": ["yes", "no"]}, "confidence": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["verdict", "confidence"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def pipeline(tiny_with_eos):
    return make_pipeline(tiny_with_eos, "tree=dynamic", "max_new_tokens=60", "runtime.max_batch=3")


@pytest.fixture(scope="module")
def reference(tiny_with_eos):
    return AutoModelForCausalLM.from_pretrained(tiny_with_eos)


def generate(pipeline, seed=0, **logits):
    return pipeline.generate(token_ids=PROMPT, logits=logits, seed=seed)


def test_penalty_bias_bad_words_and_minimum_length_match_transformers(pipeline, reference):
    unconstrained = generate(pipeline, repetition_penalty=1.4, penalize_prompt=True).token_ids
    bad_words = [unconstrained[3:5], unconstrained[9:10]]
    settings = {"repetition_penalty": 1.4, "bad_words": bad_words, "min_new_tokens": 25, "logit_bias": {str(EOS): 4.0}}
    reference_settings = {
        "repetition_penalty": 1.4,
        "bad_words_ids": bad_words,
        "min_new_tokens": 25,
        "sequence_bias": [[[EOS], 4.0]],
    }
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=60, **reference_settings)[0, 12:].tolist()
    assert generate(pipeline, penalize_prompt=True, **settings).token_ids == expected != unconstrained
    assert 25 < len(expected) < 60


def test_penalties_cover_generated_tokens_only_by_default(pipeline, reference):
    text = list(PROMPT)
    for _ in range(60):
        logits = reference(torch.tensor([text])).logits[0, -1].detach()
        for token, count in Counter(text[12:]).items():
            logits[token] = logits[token] / 1.2 ** logits[token].sign() - 0.5 + 0.6 * count
        logits[EOS] = -torch.inf
        text.append(int(logits.argmax()))
    settings = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.6, "ignore_eos": True}
    assert generate(pipeline, **settings).token_ids == text[12:]


def test_bad_words_accept_strings(pipeline):
    biased = {"logit_bias": dict.fromkeys(pipeline.tokenizer.encode_fragment("ab"), 50.0), "temperature": 3.0}
    assert "ab" in generate(pipeline, **biased).text
    assert "ab" not in generate(pipeline, bad_words=["ab"], **biased).text


def test_processors_run_in_configured_order(tiny):
    def get_first_logprobs(order):
        overrides = (
            f"logits.order={order}",
            "logits.temperature=5",
            "logits.top_p=0.5",
            "logits.processed_logprobs=true",
        )
        return make_pipeline(tiny, *overrides, "logits.logprobs=100").generate("a", max_new_tokens=1).top_logprobs[0]

    assert len(get_first_logprobs("[top_p,temperature]")) < 30 < len(get_first_logprobs("[temperature,top_p]"))


def test_logprobs_match_target_for_accepted_corrected_and_bonus_tokens(tiny):
    settings = {"temperature": 0.7, "top_k": 2, "logprobs": 3}
    baseline = make_pipeline(tiny, "mode=none", "max_new_tokens=20")
    expected = generate(baseline, **settings)
    speculative = make_pipeline(tiny, "tree=chain", "max_new_tokens=20", drafter=Oracle(expected.token_ids, {7, 8}))
    result = generate(speculative, **settings)
    assert (result.logprobs, result.top_logprobs) == (expected.logprobs, expected.top_logprobs)
    logits = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([PROMPT + result.token_ids])).logits[0, 11:-1]
    assert result.logprobs == pytest.approx(logits.log_softmax(1)[range(20), result.token_ids].tolist(), abs=1e-3)
    assert [[token for token, _ in top] for top in result.top_logprobs] == logits.topk(3).indices.tolist()
    processed = generate(speculative, processed_logprobs=True, **settings).top_logprobs
    top_two_logprobs = (logits.topk(2).values / 0.7).log_softmax(1)
    torch.testing.assert_close(torch.tensor(processed)[..., 1], top_two_logprobs.detach(), atol=1e-3, rtol=0)
    stopped = speculative.generate(token_ids=PROMPT, logits=settings, seed=0, stop_token_ids=[result.token_ids[2]])
    assert stopped.logprobs == expected.logprobs[: len(stopped.token_ids)]


@pytest.mark.parametrize("verifier", ["match", "traversal"])
def test_custom_processor_receives_committed_tokens_and_one_path(tiny, verifier):
    calls = []

    def record_call(logits, prompt, output):
        calls.append((prompt, output))

    baseline = generate(make_pipeline(tiny, "mode=none", "max_new_tokens=20"), custom={"r": record_call}).token_ids
    expected, calls[:] = list(calls), []
    overrides = "tree=eagle", "max_new_tokens=20", f"verifier={verifier}"
    assert (
        generate(
            make_pipeline(tiny, *overrides, drafter=Oracle(baseline, {5}, rank=1)), custom={"r": record_call}
        ).rounds
        < 12
    )
    assert calls == expected == [(PROMPT, baseline[:end]) for end in range(20)]


def test_custom_processor_exception_fails_only_its_request(pipeline):
    def fail_after_four_tokens(logits, prompt, output):
        return logits if len(output) < 4 else 1 / 0

    succeeded, failed = pipeline.generate_all(
        [Request(token_ids=PROMPT), Request(token_ids=PROMPT, logits={"custom": {"f": fail_after_four_tokens}})]
    )
    assert (failed.finish_reason, failed.token_ids) == ("error", succeeded.token_ids[:4])
    assert "logits.custom.f raised ZeroDivisionError" in failed.finish_detail
    assert succeeded.token_ids == generate(pipeline).token_ids


def test_prompts_file_rejects_custom_processor_target(command):
    write_lines("p.jsonl", [{"prompt": "a", "logits": {"custom": {"f": {"_target_": "builtins.print"}}}}])
    code, out, err = command("prompts=p.jsonl")
    assert (code, out) == (1, "")
    assert "logits.custom.f: should be callable" in err


def test_banning_every_token_finishes_with_error(pipeline):
    result = generate(pipeline, bad_words=[[token] for token in range(259)])
    assert (result.finish_reason, result.token_ids) == ("error", [])


@pytest.mark.parametrize("seed", range(3))
def test_output_matches_json_schema_and_forced_tokens_are_drafted(pipeline, seed):
    result = generate(pipeline, seed, json_schema=SCHEMA, temperature=1.0)
    answer = json.loads(result.text)
    assert (list(answer), answer["verdict"] in ("yes", "no"), result.finish_detail) == (
        ["verdict", "confidence"],
        True,
        "eos",
    )
    assert result.rounds <= 7 < len(result.token_ids) / 4


@pytest.mark.parametrize(
    ("key", "source"), [("regex", "[a-c]{5}-(x|yy)"), ("grammar", 'start: /[a-c]{5}/ "-" ("x" | "yy")')]
)
def test_draft_that_violates_grammar_is_rejected(tiny_with_eos, key, source):
    expected = generate(make_pipeline(tiny_with_eos, "mode=none"), **{key: source})
    assert re.fullmatch("[a-c]{5}-(x|yy)", expected.text)
    for verifier in "match", "traversal":
        drafter = Oracle(expected.token_ids, mistakes={2, 6})
        pipeline = make_pipeline(tiny_with_eos, "tree=eagle", f"verifier={verifier}", drafter=drafter)
        drafts = record_drafts(pipeline)
        assert generate(pipeline, **{key: source}).token_ids == expected.token_ids
        assert (expected.token_ids[1], (expected.token_ids[2] + 100) % 259) in drafts[0]


def test_cli_accepts_json_schema_regex_and_grammar(tiny_with_eos, command, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    arguments = "prompt=a", f"model.path={tiny_with_eos}", "max_new_tokens=60"
    from_file = command(*arguments, "logits.json_schema=s.json")[1]
    assert from_file == command(*arguments, f"logits.json_schema={json.dumps(SCHEMA)}")[1]
    assert list(json.loads(from_file)) == ["verdict", "confidence"]
    assert re.fullmatch(r"\$\d{2},\n", command(*arguments, r"logits.regex=\$[0-9]{2},")[1])
    assert command(*arguments, 'logits.grammar=root ::= "ok"')[1] == "ok\n"


@pytest.mark.parametrize(
    "invalid_settings",
    [{"regex": "("}, {"json_schema": "{"}, {"json_schema": {"type": "date"}}, {"grammar": "start: x"}],
)
def test_invalid_grammar_error_names_key(pipeline, invalid_settings):
    with pytest.raises(UserError, match=f"logits.{next(iter(invalid_settings))} is not valid"):
        generate(pipeline, **invalid_settings)


def count_repetitions(tokens, **settings):
    stop = RepetitionStop(RepetitionNgram(**settings))
    for token in tokens:
        stop.add_token(token)
    return stop.count, stop.is_triggered


def test_repetition_stop_matches_published_vectors():
    for case in shared_vectors("repetition_ngram.json")["cases"]:
        settings = {key: case[key] for key in ("size", "threshold", "window")}
        assert count_repetitions(case["generated"], **settings) == (case["count"], case["found"]), case["name"]


@given(st.lists(st.integers(0, 2), max_size=30), st.integers(1, 4), st.integers(0, 12))
def test_repetitions_are_counted_within_the_window(tokens, size, window):
    window_tokens = tokens[-window:] if window else []
    count = sum(window_tokens[start : start + size] == tokens[-size:] for start in range(len(window_tokens) - size + 1))
    assert count_repetitions(tokens, size=size, threshold=2, window=window) == (count, count >= 2)


def test_repetition_stop_respects_min_new_tokens_without_stop_token(command):
    looping = "prompt=aaaa", "logits.logit_bias={64:99}", "max_new_tokens=30", "logits.repetition_ngram.size=2"
    for minimum, length in (0, 4), (9, 9):
        command(
            *looping, "logits.repetition_ngram.threshold=3", f"logits.min_new_tokens={minimum}", f"output_dir={length}"
        )
        (result,) = read_lines(f"{length}/results.jsonl")
        assert (result["text"], result["finish_reason"]) == ("a" * length, "repetition")


def test_stop_strings_and_stop_tokens_respect_min_new_tokens(pipeline):
    settings = {"logit_bias": {64: 99.0}, "min_new_tokens": 5}
    assert pipeline.generate("x", stop="aa", logits=settings).text == "aaaa"
    assert pipeline.generate("x", stop_token_ids=[64], logits=settings).token_ids.index(64) == 5
