"""The limits that docs/limits.md states for arguments, experiment files and sweeps."""

import json
from pathlib import Path

import pytest

from specpipe import UserError
from specpipe.config.compose import compose
from specpipe.config.keys import CONF
from specpipe.config.settings import PART_GROUPS, validate_settings
from specpipe.config.signatures import read_constructor_schema


def iter_numeric_schemas(schema):
    if isinstance(schema, dict) and schema.get("type") in ("integer", "number"):
        yield schema
    for member in schema.get("anyOf", []):
        yield from iter_numeric_schemas(member)


def test_every_numeric_constructor_key_has_upper_bound():
    paths = [path for group in PART_GROUPS for path in (CONF / group).glob("*.yaml")]
    lines = [line for path in paths for line in path.read_text().splitlines() if "_target_: specpipe" in line]
    unbounded_keys = {
        key
        for line in lines
        for key, schema in read_constructor_schema(line.split()[1]).json_schema()["properties"].items()
        for number in iter_numeric_schemas(schema)
        if not number.keys() & {"maximum", "exclusiveMaximum"}
    }
    assert unbounded_keys == {"trace"}  # a request's id


@pytest.mark.parametrize(
    ("key", "limit"),
    [("n", 1024), ("max_new_tokens", 10**9), ("limit", 10**9), ("runtime.threads", 1024), ("cache.max_length", 10**9)],
)
def test_integer_limit_is_inclusive(key, limit):
    validate_settings(compose([f"{key}={limit}"]))
    with pytest.raises(UserError, match=f"{key}: .*{limit}"):
        validate_settings(compose([f"{key}={limit + 1}"]))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["tree.choices=" + "[" * 400 + "]" * 400], "tree.choices: the nesting depth"),
        (["tree.choices=" + "[" * 50_000], "tree.choices: the nesting depth"),
        (["tree.choices=" + json.dumps([[rank] for rank in range(1024)])], "tree.choices: .*at most 1023"),
        (["tree.choices=" + json.dumps([[0] * 129])], "tree.choices: .*at most 128"),
        (["seed=" + "int(" * 400 + "1" + ")" * 400], "seed: the nesting depth"),
        (["seed='" + "${a:" * 400 + "}" * 400 + "'"], "seed: the nesting depth"),
        (["+" + "a." * 400 + "a=1"], "the nesting depth"),
        (["stop=" + "[" * 5000 + "]" * 5000], "stop"),
        (["tools=" + "[" * 400 + "]" * 400], "tools: .*the nesting depth"),
        (["seed=" + "1" * 40_000], "32768 characters"),
        (["seed=[" + "a," * 2048 + "a]"], "2048 items"),
        (["seed=1"] * 1024, "1025 arguments"),
        (["experiment=/dev/zero"], "4 MiB"),
        (["tools=/dev/zero"], "4 MiB"),
    ],
)
def test_oversized_argument_is_rejected(arguments, expected_message):
    with pytest.raises(UserError, match=expected_message):
        validate_settings(compose(["tree=choices", *arguments]))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "32768"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(200)), "nesting depth"),
        ("a0: x\n" + "".join(f"a{i + 1}: {f'${{a{i}}}' * 9}\n" for i in range(12)), "32768 values"),
        ("a: &a [*a]", "recursive aliases"),
        ("seed: " + "[" * 100_000, "nesting depth"),
        ("seed: " + "[" * 90 + "]" * 90, "nesting depth"),
        ("stop_token_ids: [" + "1," * 40_000 + "]", "32768 values"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
    ],
    ids=lambda value: value[:20],
)
def test_oversized_experiment_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "mine.yaml").write_text(f"# @package _global_\n{text}")
    with pytest.raises(UserError, match=expected_message):
        compose([f"experiment={tmp_path}/mine.yaml"])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["seed=range(1000000000000)"], "over seed exceeds the limit of 10000 jobs"),
        (["seed=range(101)", "n=shuffle(range(1,101))"], "over seed, n exceeds"),
        (["logits.temperature=range(0,1,1e-12)"], "10000 jobs"),
        (["hydra/sweeper=optuna", "hydra.sweeper.n_trials=10001"], "n_trials exceeds"),
        (["seed=range(0,5,0)"], "has no values"),
        (["output_dir=s/${"], "unclosed"),
        (["seed=range(0)"], "has no values"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_write(command, arguments, expected_message):
    code, _, err = command("-m", "prompt=a", "output_dir=s", *arguments)
    assert (code, expected_message in err, Path("s").exists()) == (1, True, False), err
