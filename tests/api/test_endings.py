"""However rounds fall, a request ends where autoregressive decoding's does."""

import json
import shutil

import pytest

from specpipe import UserError
from support import Oracle, make_pipeline, random_tokens

PROMPT = random_tokens(12)


@pytest.fixture(scope="module")
def baseline(tiny):
    return make_pipeline(tiny, "mode=none", "max_new_tokens=40")


@pytest.fixture(scope="module")
def output(baseline):
    return baseline.generate(token_ids=PROMPT).token_ids


@pytest.fixture(scope="module")
def scripted(tiny, output):
    return make_pipeline(tiny, "tree=chain", "tree.max_nodes=5", "max_new_tokens=40", drafter=Oracle(output))


def get_finish_reason(result):
    return result.token_ids, result.text, result.finish_reason, result.finish_detail


def test_a_stop_token_ends_the_output_at_every_offset_in_a_round(baseline, scripted, output):
    for token in output[:14]:
        expected, result = (p.generate(token_ids=PROMPT, stop_token_ids=[token]) for p in (baseline, scripted))
        assert get_finish_reason(result) == get_finish_reason(expected)
        assert result.token_ids == output[: output.index(token) + 1]
        assert result.text == baseline.tokenizer.decode(result.token_ids[:-1])


def test_any_of_the_models_eos_ids_ends_the_output(tiny, tmp_path, output):
    directory = shutil.copytree(tiny, tmp_path / "model")
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [258, output[4]]}))
    result = make_pipeline(directory, "tree=chain", drafter=Oracle(output)).generate(token_ids=PROMPT)
    assert (result.token_ids, result.finish_reason, result.finish_detail) == (output[:5], "stop", "eos")


def test_a_stop_string_may_span_rounds_and_is_never_streamed(baseline, scripted):
    text = baseline.generate(token_ids=PROMPT).text
    stops = [text[i : i + 3] for i in range(len(text) - 2) if text[i + 2] != "\ufffd"]
    assert len(stops) > 8
    for stop in stops:
        stream = scripted.stream(token_ids=PROMPT, stop=["never", stop])
        assert "".join(stream) == text[: text.index(stop)] == stream.result.text
        assert get_finish_reason(stream.result) == get_finish_reason(baseline.generate(token_ids=PROMPT, stop=stop))


@pytest.mark.parametrize("limit", range(1, 10))
def test_the_token_limit_is_exact(scripted, output, limit):
    result = scripted.generate(token_ids=PROMPT, max_new_tokens=limit)
    assert (result.token_ids, result.finish_reason) == (output[:limit], "length")
    assert result.drafted == result.accepted == limit - 1 - result.rounds


@pytest.mark.parametrize("tree", ["tree=medusa", "tree=dynamic"])
@pytest.mark.parametrize("length", [245, 254, 255])
def test_the_draft_shrinks_at_the_end_of_the_context(tiny, baseline, tree, length):
    expected = baseline.generate(token_ids=random_tokens(length))
    pipeline = make_pipeline(tiny, tree, drafter=Oracle(expected.token_ids + [1] * 9))
    assert get_finish_reason(pipeline.generate(token_ids=random_tokens(length))) == get_finish_reason(expected)
    assert (len(expected.token_ids), expected.finish_detail) == (256 - length, "the context is full")
    with pytest.raises(UserError, match=r"256 tokens.*context of 256"):
        pipeline.generate(token_ids=random_tokens(256))


def test_acceptance_matches_a_hand_count(tiny, output):
    # Positions 1-3 and the bonus 4; 5, then 6 corrected; 7 corrected; 8-10 and the bonus 11.
    pipeline = make_pipeline(tiny, "tree=chain", "tree.max_nodes=3", drafter=Oracle(output, mistakes={6, 7}))
    result = pipeline.generate(token_ids=PROMPT, max_new_tokens=12)
    assert (result.rounds, result.drafted, result.accepted, result.accepted_by_depth) == (4, 12, 7, [3, 2, 2])
