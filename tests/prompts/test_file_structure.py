"""Headers, quotes, JSON layouts, compression and limits."""

import gzip
import json

import pytest

from specpipe import UserError
from specpipe.prompts import files, limits, source

WHY_HOW = ["Why?", "How?"]


def get_prompts(conversations):
    return [entry.first_request.prompt for entry in conversations]


@pytest.mark.parametrize(
    ("name", "text", "expected_prompts"),
    [
        ("p.csv", "Input,,\nid,category,prompt\n1,qa,Why?\n2,qa,How?\n", WHY_HOW),
        ("p.csv", "Question\n\nid;prompt\n1;Why?\n2;How?\n", WHY_HOW),
        ("p.csv", "id,category,prompt\n1,question,Why?\n2,text,How?\n", WHY_HOW),
        ("p.csv", ",prompt\n0,Why?\n1,How?\n", WHY_HOW),
        ("p.csv", 'id, prompt\n1, "Why?"\n2, How?\n', WHY_HOW),
        ("p.csv", "prompt;notes, if any, in full\nWhy?;a\nHow?;b\n", WHY_HOW),
        ("p.csv", "id,prompt\r1,Why?\r2,How?\r", WHY_HOW),
        ("p.csv", "id,prompt\r\r\n1,Why?\r\r\n2,How?\r\r\n", WHY_HOW),
        ("p.csv", 'id,prompt\n1,"    def f(x):\n        "\n2,  b \n', ["    def f(x):\n        ", "  b "]),
        ("p.csv", 'id,prompt\n1,"Well, then\nyes, no\r\nor\r"\n', ["Well, then\nyes, no\r\nor\r"]),
        ("p.tsv", 'id\tprompt\n1\tSay "hi"\n2\t"""Hi"" is\n\tshort"\n', ['Say "hi"', '"Hi" is\n\tshort']),
        ("p.txt", "Question, please?\nWhy, then?\n\tf(x)\n", ["Question, please?", "Why, then?", "\tf(x)"]),
        ("p.json", '{"text": ["Why?", "How?", "Who?"]}', [*WHY_HOW, "Who?"]),
        ("p.json", '{"id": [4, 5], "prompt": ["Why?", "How?"]}', WHY_HOW),
        ("p.json", '{"name": "x", "prompts": ["Why?", "How?"]}', WHY_HOW),
        ("p.json", '[{"role": "teacher", "prompt": "Why?"}, {"role": "pirate", "prompt": "How?"}]', WHY_HOW),
        ("p.jsonl", '"Why?"\n"How?"', WHY_HOW),
    ],
)
def test_prompts_are_read_as_saved(read_content, name, text, expected_prompts):
    assert get_prompts(read_content(name, text)) == expected_prompts
    assert get_prompts(read_content(f"{name}.gz", gzip.compress(text.encode()))) == expected_prompts


def test_stop_cells_follow_the_command_line(read_content):
    text = 'prompt,stop\na,"[""END"",""STOP""]"\nb,\\n\nc,"\n\n"\nd,"[x, y]"\ne, Q:\nf,\n'
    stops = [entry.first_request.stop_strings for entry in read_content("p.csv", text)]
    assert stops == [["END", "STOP"], ["\n"], ["\n\n"], ["x", "y"], [" Q:"], []]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("p.tsv", 'id\tprompt\n1\t"Hello" is a greeting\n2\tHow?\n', 'line 2: a quote opens a cell in .*"Hello"'),
        ("p.tsv", 'id\tprompt\n1\t"Translate: hi\n2\tHow?\n3\t5 ft 3"\n4\tWhat?\n', "line 2: the quote in .*3 rows"),
        ("p.csv", 'id,prompt\nq09,"Translate: hi\nq10,5 ft 3"\n', "line 2: the quote in .*2 rows"),
        ("p.csv", 'prompt,category\n"Translate,qa\n5 ft 3",qa\n', "line 2: the quote in .*2 rows"),
        ("p.tsv", 'id\tprompt\n1\t"Hello"\n', 'line 2: the quotes of "Hello" either'),
        ("p.csv", "Input\nprompt\nWhy?\n", "the header is either line 1 .* or line 2"),
        ("p.csv", "Input,draft\nid,prompt\n1,Why?\n", "the header is either line 1 .* or line 2"),
        ("p.csv", "id,prompt\n1,Why?\n\ufeffid,prompt\n2,How?\n", "line 3: this is either a second header"),
        ("p.csv", "id,prompt,\n1,Why, then?\n", "line 2: ' then.' is in column 3, which has no name"),
        ("p.csv", "prompt\nDear Ann,\n", "line 2: more cells than the header has"),
        ("p.csv", "prompt,max_new_tokens\na,1.000\n", "line 2: max_new_tokens: should be a valid integer"),
        ("p.csv", "prompt,seed\na,1.23457E+17\n", "line 2: seed: should be a valid integer"),
        ("p.txt", "id\tprompt\n1\tWhy?\n2\tHow?\n", "line 1: this is either a prompt or the start of a table"),
        ("p.txt", "My list\nid;question\n1;Why?\n", "line 2: this is either a prompt or the start of a table"),
        ("p.txt", "1\tWhy?\n2\tHow?\n", "the start of a table"),
        ("p.txt", "Prompt\nWhy?\n", "the start of a table"),
        ("p.txt", json.dumps(WHY_HOW, indent=1), "either one JSON document or a prompt on each line"),
        ("p.txt", "Why?".encode("utf-16-le"), "line 1: a NUL character"),
        ("p.json", '{"prompt": ["a", "b"], "stop": ["x", "y"]}', "either separate prompts or the turns"),
        ("p.json", '{"system": "S", "data": [{"prompt": "a"}]}', "'system' is either metadata or"),
        ("p.json", '{"title": "Why?", "tags": ["a", "b"]}', "'tags' is either the list of prompts or"),
        ("p.json", '[{"prompt": "a"}, {"prompt": "b", "prompt": "c"}]', "item 2: the key 'prompt' appears twice"),
        ("p.json", '[\n"a"\n"b"]', "line 3: not JSON"),
        ("p.json", '[\n"a"]\n["b"]', "line 2: not JSON .Extra data"),
        ("p.jsonl", '{"prompt": "a"} {"prompt": "b"}', "line 1: not JSON .Extra data"),
        ("p.jsonl", '{"prompt": "a", "x": %s}' % ("[" * 100 + "]" * 100), "line 1: .* the limit is 100 levels"),
        ("p.jsonl.gz", gzip.compress(b'{"prompt": "a"}', mtime=0)[:-4], "invalid gzip data"),
        ("p.xlsx", b"PK\x03\x04", "an Excel workbook"),
        ("p.csv", "prompt" + "," * 1024, "1025 columns; the limit is 1024"),
    ],
)
def test_ambiguous_or_invalid_file_is_refused(read_content, name, content, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_content(name, content)


def test_table_with_too_many_lines_is_refused(read_content):
    with pytest.raises(UserError, match="the limit for a table is 10000000"):
        read_content("p.csv", "prompt" + "\n" * 10_000_001)


FORMATS = {
    "p.txt": lambda prompts: "\n".join(prompts),
    "p.csv": lambda prompts: "\n".join(["prompt", *prompts]),
    "p.json": json.dumps,
    "p.jsonl": lambda prompts: "\n".join(json.dumps({"prompt": prompt}) for prompt in prompts),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_limit_applies_to_each_format(read_content, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_PROMPT_COUNT", 3)
    monkeypatch.setattr(limits, "MAX_RECORD_CHARACTERS", 50)
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 500)
    monkeypatch.setattr(source, "MAX_STREAM_BYTES", 500)
    format_file = FORMATS[name]
    assert len(read_content(name, format_file(["a" * 30] * 3))) == 3
    assert len(read_content(name, format_file(["a"] * 4), limit=2)) == 2
    with pytest.raises(UserError, match="limit of 3 records"):
        read_content(name, format_file(["a"] * 4))
    with pytest.raises(UserError, match=r"(line|item) \d: the record has \d+ characters; the limit is 50"):
        read_content(name, format_file(["a", "a" * 51]))
    with pytest.raises(UserError, match="bytes; the limit is"):
        read_content(name, format_file(["a" * 501]))
    with pytest.raises(UserError, match="when decompressed, exceeds the limit"):
        read_content(f"{name}.gz", gzip.compress(format_file(["a" * 501]).encode()))
