"""Reading prompts files in each supported format."""

import json
from pathlib import Path

import pytest

from specpipe import UserError
from specpipe.prompts.conversation import read_file
from specpipe.prompts.records import RecordParser


def make_message(role, content):
    return {"role": role, "content": content}


def to_jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read_prompts(directory, name, text):
    """Return each conversation's messages up to the first answer, followed by its later turns."""
    (directory / name).write_bytes(text.encode())
    return [
        [*((message.role, message.text) for message in entry.first_request.get_messages()), *entry.later_turns]
        for entry in read_file(directory / name, RecordParser())
    ]


TWO_PROMPTS = [[("user", "Why, é?")], [("user", "How?")]]
CHAT = [[("system", "Be brief."), ("user", "Hi"), "More"]]
SHAREGPT = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"), ("human", "More"), ("gpt", "No")]
FILES = {
    "lines.txt": ("Why, é?\n \n  How?  ", [TWO_PROMPTS[0], [("user", "  How?  ")]]),
    "records.txt": (to_jsonl({"prompt": "Why, é?"}, {"prompt": "How?"}), TWO_PROMPTS),
    "braces.txt": ('{"a": 1}\n[2]', [[("user", '{"a": 1}')], [("user", "[2]")]]),
    "records.json": (to_jsonl({"question": "Why, é?", "answer": "So."}, {"Text": "How?"}), TWO_PROMPTS),
    "strings.json": (json.dumps(["Why, é?", "How?"]), TWO_PROMPTS),
    "wrapped.json": (
        json.dumps({"name": "x", "data": [{"prompt": "Why, é?"}, {"prompt": "How?"}]}, indent=1),
        TWO_PROMPTS,
    ),
    "commas.csv": ('ID,Prompt\n1,"Why, é?"\n,\n2,How?\n', TWO_PROMPTS),
    "semicolons.CSV": ("My prompts;\n\nid;question;\n1;Why, é?;\n2;How?;\n", TWO_PROMPTS),
    "tabs.tsv": ("prompt\nWhy, é?\nHow?\n", TWO_PROMPTS),
    "turns.csv": ("Turn 2,System prompt,turn1,turn_3\nMore,Be brief.,Hi,\n", CHAT),
    "cell.csv": ('prompt\n"One\n\n""two"""\n', [[("user", 'One\n\n"two"')]]),
    "spec_bench.jsonl": (
        to_jsonl({"question_id": 8, "turns": ["Hi", "More"], "reference": ["x"]}),
        [[("user", "Hi"), "More"]],
    ),
    "sharegpt.json": (
        json.dumps(
            [{"conversations": []}, {"id": "a", "conversations": [{"from": a, "value": b} for a, b in SHAREGPT]}],
            indent=2,
        ),
        CHAT,
    ),
    "alpaca.json": (
        json.dumps([{"instruction": "Why,", "input": "é?", "output": "x"}, {"instruction": "How?", "input": ""}]),
        [[("user", "Why,\n\né?")], [("user", "How?")]],
    ),
    "alpaca.jsonl": (to_jsonl({"instruction": "More", "history": [["Hi", "Hello"]], "system": "Be brief."}), CHAT),
    "fine_tuning.jsonl": (
        to_jsonl(
            {
                "messages": [
                    make_message("user", "Hi"),
                    make_message("assistant", "Ho"),
                    make_message("user", "?"),
                    make_message("assistant", "!"),
                ]
            }
        ),
        [[("user", "Hi"), ("assistant", "Ho"), ("user", "?")]],
    ),
    "batch.jsonl": (
        to_jsonl(
            {
                "custom_id": "a",
                "body": {"messages": [make_message("user", [{"type": "text", "text": "Hi"}]) | {"name": "u"}]},
            }
        ),
        [[("user", "Hi")]],
    ),
    "one_chat.json": (
        json.dumps([make_message("developer", "Be brief."), make_message("User", "Hi")], indent=2),
        [CHAT[0][:2]],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_parses_with_and_without_bom_and_crlf(tmp_path, name):
    text, expected = FILES[name]
    assert read_prompts(tmp_path, name, text) == expected
    assert read_prompts(tmp_path, name, "\ufeff\r\n" + text.replace("\n", "\r\n") + "\r\n\r\n") == expected


def test_csv_cells_are_converted_to_column_types(tmp_path):
    path = tmp_path / "p.csv"
    path.write_text("id,prompt,max_new_tokens,chat_template,category\n007,1.10,64.0,FALSE,3\n7,null,,,\n")
    first, second = (entry.first_request for entry in read_file(path, RecordParser()))
    assert (first.id, first.prompt, first.max_new_tokens, first.chat_template) == ("007", "1.10", 64, False)
    assert (first.category, second.id, second.prompt) == ("3", 7, "null")


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("p.csv", "a,b\n1,2\n", "needs a header with one of the columns prompt"),
        ("p.csv", 'prompt\n"a\nb"\nWhy, then?\n', "line 4: more cells than the header has"),
        ("p.csv", 'prompt\nfine\n"open\nand on\n', "line 3: unexpected end"),
        ("p.csv", "prompt,Prompt\na,b\n", "the column prompt appears twice"),
        ("p.csv", "prompt,seed\na,1\nb,x\n", "line 3: seed: should be a valid integer"),
        ("p.csv", "prompt\n", "contains no prompts"),
        ("p.json", '[\n{"prompt": "a"},\n]', "line 2: not JSON.*trailing comma"),
        ("p.json", '[{"prompt": "a"}, 5]', "item 2: should be an object"),
        ("p.json", "[" * 100_000, "too deep"),
        ("p.md", "Why?", r"needs a name that ends in \.txt"),
        (
            "p.jsonl",
            to_jsonl({"messages": [make_message("user", [{"type": "image_url"}])]}),
            "line 1: .* can only be text",
        ),
        ("p.jsonl", to_jsonl({"prompt": "a", "turns": ["b"]}), "needs exactly one of"),
        ("p.jsonl", to_jsonl({"instruction": "a", "history": 5}), "history should be"),
    ],
)
def test_invalid_file_error_names_location(tmp_path, name, text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_prompts(tmp_path, name, text)


def test_csv_and_jsonl_produce_identical_output(command):
    Path("p.csv").write_text("system,turn 1,turn 2\nBe brief.,Hi,More\n")
    Path("p.jsonl").write_text(to_jsonl({"system": "Be brief.", "turns": ["Hi", "More"]}))
    code, out, _ = command("prompts=p.csv")
    assert (code, out) == command("prompts=p.jsonl")[:2]
    assert code == 0
