"""Property tests: what the standard library's writers save is read unchanged, or is refused as ambiguous."""

import csv
import io
import json

from hypothesis import given, reject, settings
from hypothesis import strategies as st

from specpipe import UserError

PROPERTY_SETTINGS = settings(max_examples=150, derandomize=True, deadline=None, database=None)
FRAGMENTS = [*' \t\n",;|\\[]{}:a1é山😀\u2028\x85\x0c', "null", "\\n", "1.0"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join).filter(str.strip)
RECORDS = st.lists(
    st.fixed_dictionaries({"prompt": TEXTS}, optional={"system": TEXTS, "seed": st.integers(0, 2**63 - 1)}),
    min_size=1,
    max_size=4,
).map(lambda records: [record | {"id": 10 + index} for index, record in enumerate(records)])


def dump_requests(conversations):
    return [entry.first_request.model_dump(exclude_unset=True) for entry in conversations]


@PROPERTY_SETTINGS
@given(
    RECORDS,
    st.permutations(["id", "prompt", "system", "seed"]),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_table_round_trip(read_content, records, columns, delimiter, quoting, line_ending):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, delimiter=delimiter, quoting=quoting, lineterminator=line_ending)
    writer.writeheader()
    writer.writerows(records)
    try:
        conversations = read_content("p.tsv" if delimiter == "\t" else "p.csv", stream.getvalue())
    except UserError as error:
        assert "either opens a cell" in str(error)
        assert any(delimiter in str(cell) and "\n" in str(cell) for record in records for cell in record.values())
        reject()
    assert dump_requests(conversations) == records


@PROPERTY_SETTINGS
@given(RECORDS, st.sampled_from(["lines", "list", "wrapped"]), st.sampled_from([None, 0, 2]), st.booleans())
def test_json_round_trip(read_content, records, layout, indent, ensure_ascii):
    if layout == "lines":
        text = "\n".join(json.dumps(record, ensure_ascii=ensure_ascii) for record in records)
    else:
        text = json.dumps(records if layout == "list" else {"data": records}, indent=indent, ensure_ascii=ensure_ascii)
    assert dump_requests(read_content("p.json", text)) == records


@PROPERTY_SETTINGS
@given(st.lists(TEXTS.map(lambda text: text.replace("\n", " ") + "?"), min_size=1), st.sampled_from(["\n", "\r\n"]))
def test_text_round_trip(read_content, prompts, line_ending):
    prompts = ["Why?", *prompts]
    assert [entry.first_request.prompt for entry in read_content("p.txt", line_ending.join(prompts))] == prompts


@PROPERTY_SETTINGS
@given(st.lists(st.text('a "', min_size=1, max_size=4).filter(str.strip), min_size=1, max_size=5))
def test_unquoted_tsv_never_loses_a_row(read_content, prompts):
    text = "id\tprompt\n" + "".join(f"{index}\t{prompt}?{prompt}\n" for index, prompt in enumerate(prompts))
    try:
        conversations = read_content("p.tsv", text)
    except UserError as error:
        assert "quote" in str(error)
    else:
        assert [entry.first_request.id for entry in conversations] == list(range(len(prompts)))
