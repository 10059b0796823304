"""No character is lost, doubled or replaced, wherever the prompt ends and whichever kind the tokenizer is."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from specpipe import UserError
from specpipe.api.detokenizer import Detokenizer
from specpipe.model.info import ModelInfo
from support import EOS, make_pipeline

ALPHABET = "ab No.é€山と😀\n\ufffd"
thorough = settings(max_examples=150)


@cache
def get_tokenizer(directory):
    return ModelInfo(str(directory)).tokenizer


@pytest.fixture(scope="module", params=["tiny", "tiny_sentencepiece"])
def directory(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def tokenizer(directory):
    return get_tokenizer(directory)


@pytest.fixture(scope="module")
def sentencepiece(tiny_sentencepiece):
    return make_pipeline(tiny_sentencepiece, "mode=none", "max_new_tokens=12")


def stream_text(tokenizer, preceding, tokens, stop_strings=()):
    detokenizer, pieces = Detokenizer(tokenizer.token_bytes, preceding, stop_strings), []
    for token in tokens:
        pieces.append(detokenizer.add_token(token))
        if detokenizer.stop_found:
            break
    return "".join(pieces) + detokenizer.flush_text(), detokenizer.stop_found, len(pieces)


@thorough
@given(st.text(ALPHABET), st.data())
def test_the_prompts_whole_characters_and_the_output_join_to_the_text(tokenizer, text, data):
    tokens = tokenizer.encode_raw_prompt(text := f"a{text}")
    for index in data.draw(st.lists(st.integers(0, len(tokens)), max_size=2)):
        tokens.insert(index, EOS)
    split = data.draw(st.integers(0, len(tokens)))
    prompt_text = b"".join(tokenizer.token_bytes[token] for token in tokens[:split]).decode(errors="ignore")
    assert prompt_text.removeprefix(" ") + stream_text(tokenizer, tokens[:split], tokens[split:])[0] == text


@thorough
@given(st.lists(st.integers(0, 258), max_size=12))
def test_any_tokens_of_a_byte_level_tokenizer_decode_as_in_transformers(tiny, tokens):
    tokenizer = get_tokenizer(tiny)
    expected = tokenizer.reference.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert stream_text(tokenizer, [], tokens)[0] == tokenizer.decode(tokens) == expected


def test_an_incomplete_character_affects_no_other(tokenizer):
    tokens, word = tokenizer.encode_fragment("aと海"), tokenizer.encode_fragment("aé")
    assert stream_text(tokenizer, [], tokens[:-1])[0] == "aと\ufffd"
    assert stream_text(tokenizer, tokens[:-1], word[1:])[0] == "é"
    assert stream_text(tokenizer, tokens[:-1], [])[0] == ""


@thorough
@given(
    st.lists(st.sampled_from(["a", "b", "€", "\n", "<end>", "end"]), max_size=10),
    st.lists(
        st.lists(st.sampled_from(["a", "b", "€", "<end>", "end"]), min_size=1, max_size=3).map("".join), max_size=3
    ),
)
def test_the_text_ends_before_the_first_stop_string(tiny, fragments, stop_strings):
    """A stop string can occur in the visible text, or in the text with each special token as a whole."""
    tokenizer = get_tokenizer(tiny)
    tokens = tokenizer.encode_fragment("".join(fragments))
    expected = tokenizer.decode(tokens), False, len(tokens)
    for count in range(1, len(tokens) + 1):
        whole = tokenizer.reference.decode(tokens[:count]).replace("<end>", "#")
        visible, patterns = whole.replace("#", ""), [stop.replace("<end>", "#") for stop in stop_strings]
        texts = [visible[: visible.index(stop)] for stop in stop_strings if stop in visible]
        texts += [whole[: whole.index(stop)].replace("#", "") for stop in patterns if "#" in stop and stop in whole]
        if texts:
            expected = min(texts, key=len), True, count
            break
    text, stop_found, count = stream_text(tokenizer, [], tokens, stop_strings)
    assert (text, bool(stop_found), count) == expected


def test_a_stop_string_that_names_a_special_token_ends_a_request(tiny):
    fields = {"logits": {"logit_bias": {EOS: 100.0}}, "max_new_tokens": 5}
    result = make_pipeline(tiny, "mode=none").generate("x", stop="<end>", **fields)
    assert (result.token_ids, result.text, result.finish_reason) == ([EOS], "", "stop")


@pytest.mark.parametrize("stop", ["x" * 1025, ["x"] * 257])
def test_stop_strings_past_the_limits_are_refused(sentencepiece, stop):
    with pytest.raises(UserError, match=r"stop.*(1024|256)"):
        sentencepiece.generate("x", stop=stop)


@pytest.mark.parametrize("chat_template", [False, True])
@pytest.mark.parametrize("expected", ["と海", " No"])
def test_a_regex_gives_its_text_after_byte_tokens(sentencepiece, expected, chat_template):
    result = sentencepiece.generate("山川", chat_template=chat_template, logits={"regex": expected}, trace=True)
    assert result.text == expected


def test_only_a_new_message_drops_its_first_space(sentencepiece, tiny_sentencepiece):
    reference = AutoTokenizer.from_pretrained(tiny_sentencepiece)
    fields = {"logits": {"logit_bias": {reference.convert_tokens_to_ids("▁No"): 100.0}}, "max_new_tokens": 2}
    answer = sentencepiece.generate("ab", **fields)
    assert answer.text == reference.decode(answer.token_ids) == "No No"
    assert sentencepiece.generate("ab", chat_template=False, **fields).text == " No No"
    messages = [{"role": "assistant", "content": "ab"}]
    assert sentencepiece.generate(messages=messages, continue_final_message=True, **fields).text == " No No"
