import json
import random
import re

import pytest

from specpipe import Request, UserError
from specpipe.logits.bad_strings import compile_string_ban
from specpipe.logits.no_repeat import NgramIndex
from specpipe.model.info import ModelInfo
from support import EOS, make_pipeline


@pytest.fixture(scope="module", params=["tiny_with_eos", "tiny_sentencepiece"])
def pipeline(request):
    return make_pipeline(request.getfixturevalue(request.param), "tree=dynamic", "max_new_tokens=60")


def sample_results(pipeline, count=6, **logits):
    settings = {"temperature": 2.0} | logits
    return pipeline.generate_all(Request(token_ids=[70], seed=seed, logits=settings) for seed in range(count))


def nest_schema(depth):
    return {"type": "boolean"} if depth == 1 else {"items": nest_schema(depth - 1)}


def chain_references(count, depth):
    definitions = {str(count): {"type": "null"}}
    for index in range(count):
        definitions[str(index)] = {"$ref": f"#/$defs/{index + 1}"}
        for _ in range(depth):
            definitions[str(index)] = {"type": "array", "items": definitions[str(index)]}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def chain_rules(count):
    rules = "".join(f'a{index}: "a" a{index + 1}\n' for index in range(count))
    return f'start: a0\n{rules}a{count}: "a"'


@pytest.mark.parametrize(
    "logits",
    [
        {"json_schema": chain_references(511, 1)},
        {"json_schema": chain_references(20, 50)},
        {"grammar": chain_rules(1278)},
    ],
)
def test_longest_reference_chain_compiles(pipeline, logits):
    assert pipeline.generate(token_ids=[70], logits=logits, max_new_tokens=1).finish_reason == "length"


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ({"json_schema": {"enum": [1234567890123456789]}}, "enum has 1234567890123456789"),
        ({"json_schema": {"properties": {"default": {"const": {"id": [-(2**53) - 1]}}}}}, "const has"),
        ({"json_schema": {"$ref": "#/parts/a", "parts": {"a": {"const": 2**53 + 1}}}}, "const has"),
        ({"grammar": 'start: "%json {" %json {"const": 1e30}'}, "const has"),
        ({"json_schema": {"type": "integer", "minimum": 10**19}}, "minimum="),
        ({"json_schema": '{"maximum": NaN}'}, "maximum="),
        ({"json_schema": {"items": {"max_length": 3}}}, "write maxLength"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "format": "phone"}}, "format"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "lenient"),
        ({"json_schema": '{"type": "string", "type": "null"}'}, "'type' occurs twice"),
        ({"json_schema": {"const": {1, 2}}}, "logits.json_schema"),
        ({"json_schema": nest_schema(65)}, "64 levels"),
        ({"json_schema": "[" * 500_000}, "64 levels"),
        ({"json_schema": chain_references(5000, 1)}, r"\$ref values"),
        ({"grammar": chain_rules(5000)}, "more than 1280 rules"),
        ({"regex": "a" * (2**20 + 1)}, "the limit is 1048576"),
        ({"regex": "a", "suppress_tokens": [EOS]}, "suppress_tokens"),
        ({"suppress_tokens": [10**6]}, "suppress_tokens"),
        ({"logit_bias": {10**6: 1.0}}, "logit_bias"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"bad_words": ["a"] * 10_001}, "at most 10000"),
        ({"repetition_ngram": {"size": 3}}, "both size and threshold"),
        ({"repetition_ngram": {"size": 3, "threshold": 3, "window": 4}}, "window"),
    ],
)
def test_unenforceable_constraint_is_rejected(pipeline, logits, message):
    with pytest.raises(UserError, match=message):
        pipeline.generate(token_ids=[70], logits=logits)


@pytest.mark.parametrize(("minimum", "maximum"), [(2**62 + 1, 2**62 + 5000), (0, 2**63 - 1), (2**53 - 3, 2**53 - 1)])
def test_large_integer_bounds_hold(pipeline, minimum, maximum):
    results = sample_results(pipeline, json_schema={"type": "integer", "minimum": minimum, "maximum": maximum})
    assert all(minimum <= json.loads(result.text) <= maximum for result in results)


def test_minimum_length_applies_until_the_grammar_is_complete(pipeline):
    for result in sample_results(pipeline, json_schema={"type": "boolean"}, min_new_tokens=20):
        assert (result.text in ("true", "false"), result.finish_reason) == (True, "stop")
    for result in sample_results(pipeline, regex="[0-9]+", min_new_tokens=5, logit_bias={EOS: 99.0}):
        assert (len(result.token_ids), result.finish_reason) == (6, "stop")


@pytest.mark.parametrize("word", ["ab", " a", "aba", "é"])
def test_bad_string_never_occurs_in_any_tokenization(pipeline, word):
    settings = {"regex": "[abéè ]{25}"}
    assert any(word in result.text for result in sample_results(pipeline, 12, **settings))
    for result in sample_results(pipeline, 12, bad_words=[word], **settings):
        assert not re.search(rf"\b{word}\b", result.text)
        assert re.fullmatch(settings["regex"], result.text)


def test_string_ban_equals_a_search_of_every_continuation(pipeline):
    model_info, generator = pipeline.model.model_info, random.Random(0)
    token_bytes, tokens = model_info.tokenizer.token_bytes, range(model_info.spec.vocab_size)
    pieces = [token_bytes[token].decode(errors="ignore") for token in tokens]
    pieces = [piece for piece in pieces if len(piece) > 1] + list("No山")
    for _ in range(30):
        word = "".join(generator.choices(pieces, k=2))[generator.randrange(2) :]
        history = [*model_info.tokenizer.encode_fragment(word)[: generator.randrange(3)], EOS]
        text = b"".join(token_bytes[token] for token in history)
        start = max(len(text) - len(word.encode()) + 1, 0)
        # "|" marks the start of the token, where a word may begin, and may interrupt the string.
        pattern = b"\\|?".join(re.escape(bytes([byte])) for byte in word.encode())
        pattern = rb"(?:^|(?<=\|)|(?=.*\|)|(?<!\w))" * word[0].encode().isalnum() + pattern
        pattern += rb"(?!\w)" * word[-1].encode().isalnum()
        expected = {token for token in tokens if re.search(pattern, text[start:] + b"|" + token_bytes[token], re.S)}
        assert set(compile_string_ban((word,), model_info).find_banned_tokens(reversed(history)).tolist()) == expected


def test_a_token_that_holds_a_longer_word_is_not_banned(tiny_sentencepiece):
    model_info = ModelInfo(str(tiny_sentencepiece))
    banned = compile_string_ban(("a",), model_info).find_banned_tokens([]).tolist()
    assert {model_info.tokenizer.decode_token(token) for token in banned} == {"a", " a"}  # not "ab" or " ab"


@pytest.mark.parametrize("size", [1, 2, 4])
def test_ngram_index_equals_a_scan_of_the_history(size):
    generator, index, committed = random.Random(size), NgramIndex(size), []
    for _ in range(40):
        committed += generator.choices(range(3), k=generator.randint(1, 2))
        path = tuple(generator.choices(range(4), k=generator.randrange(7)))
        history = [*committed, *path]
        ngrams = [history[start : start + size] for start in range(len(history) - size + 1)]
        expected = {ngram[-1] for ngram in ngrams if ngram[:-1] == history[len(history) - size + 1 :]}
        assert index.find_banned_tokens(committed, path) == expected


def test_smallest_temperature_samples_the_argmax(pipeline):
    expected = sample_results(pipeline, 1, temperature=0)[0].token_ids
    assert sample_results(pipeline, 1, temperature=1e-40)[0].token_ids == expected
