import io
import json
import sys
from pathlib import Path

import pytest

import specpipe
from specpipe import UserError
from specpipe.config.arguments import escape_arguments, reject_bare_words, restore_arguments
from specpipe.config.compose import compose
from specpipe.config.experiment import format_experiment
from support import read_lines

PATH_NAMES = [
    *("${oc.env:HOME}.jsonl", "${", "\\${x}", "a,b", "[a]", "a=b c", "1e3", "007", "null", "true", "???", "\\???"),
    *("'a'", "it's", "a\\", "range(3)", "é\n", "\udcff"),
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "${HOME}, \\${x} ${", "b": "???", "a": "1e3"}}]
FAST_OVERRIDES = "runtime.backend=torch", "mode=none", "max_new_tokens=1"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_experiment(text, name="mine.yaml"):
    Path(name).write_text(f"# @package _global_\n{text}")
    return f"experiment={name}"


def test_version_flag_prints_package_version(command):
    assert command("--version")[:2] == (0, f"specpipe {specpipe.__version__}\n")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["serve"], "task=serve"),
        (["--run", "bench"], "task=bench"),
        (["eagle"], "mode=eagle"),
        (["a.yaml"], "experiment=a.yaml"),
        (["-m", "Why?"], "prompt="),
        (["Is 1 + 1 = 2?"], "prompt="),
    ],
)
def test_bare_word_error_names_the_key(arguments, expected_message):
    reject_bare_words(["--cfg", "job", "n=2", "~seed"])
    with pytest.raises(UserError, match=expected_message):
        reject_bare_words(arguments)


@pytest.mark.parametrize("name", PATH_NAMES)
def test_existing_path_is_taken_as_typed(name):
    Path(name).touch()
    arguments = [f"{key}={name}" for key in ("prompts", "output_dir", "model.path", "drafter.load_memory")]
    config = compose(arguments)
    assert [config["prompts"], config["output_dir"], config["model"]["path"], config["drafter"]["load_memory"]] == [
        name
    ] * 4
    restored = restore_arguments(escape_arguments(arguments[:1]), arguments)
    assert escape_arguments(restored) == escape_arguments(arguments[:1])


@pytest.mark.parametrize(
    ("value", "expected_output_dir", "expected_save_memory"),
    [
        ("a,b", "a,b", "a,b"),
        ("null", "null", None),
        ("'null'", "null", "null"),
        ("'${x},y'", "${x},y", "${x},y"),
        ("~/a", "~/a", "~/a"),
        ("~no_such_user", "./~no_such_user", "./~no_such_user"),
    ],
)
def test_new_path_is_taken_as_typed(value, expected_output_dir, expected_save_memory):
    config = compose([f"output_dir={value}", f"drafter.save_memory={value}"])
    assert (config["output_dir"], config["drafter"]["save_memory"]) == (expected_output_dir, expected_save_memory)


def test_ambiguous_or_empty_path_is_rejected():
    for name in "a", "b", "a,b":
        Path(name).touch()
    with pytest.raises(UserError, match="both a path and a list"):
        escape_arguments(["-m", "prompts=a,b"])
    with pytest.raises(UserError, match="output_dir is empty"):
        compose(["output_dir="])


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_sweep_over_paths_and_template_variables(command, launcher):
    for name in "${a}.txt", "b,c.txt":
        Path(name).write_text("hello")
    arguments = "prompts=${a}.txt,'b,c.txt'", "chat_template_kwargs.x=true,false", "output_dir=s,${x}"
    launcher_arguments = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"] * (launcher == "joblib")
    code, _, err = command("-m", *arguments, *launcher_arguments, *FAST_OVERRIDES)
    assert code == 0, err
    records = [json.loads(Path(f"s,${{x}}/{job}/config.json").read_text()) for job in range(4)]
    assert [(record["config"]["prompts"], record["config"]["chat_template_kwargs"]["x"]) for record in records] == [
        (name, value) for name in ("${a}.txt", "b,c.txt") for value in (True, False)
    ]
    assert {"prompts=b,c.txt", "chat_template_kwargs.x=false"} <= set(records[3]["arguments"])
    assert len(read_lines("s,${x}/3/results.jsonl")) == 1


def test_tools_are_read_from_text_file_or_experiment():
    Path("nested").mkdir()
    for name in "[t].json", "nested/beside.json":
        Path(name).write_text(json.dumps(TOOLS))
    for argument in (
        f"tools={json.dumps(TOOLS)}",
        "tools=[t].json",
        write_experiment(f"tools: {json.dumps(TOOLS)}", "inline.yaml"),
        write_experiment(f"tools: |\n  {json.dumps(TOOLS)}", "text.yaml"),
        write_experiment("tools: beside.json", "nested/file.yaml"),
    ):
        assert json.dumps(compose([argument])["tools"]) == json.dumps(TOOLS)


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("tools=absent.json", "tools: cannot read"),
        ("tools=[{]", "tools: .* not JSON"),
        ('tools={"a": 1}', "JSON list"),
        ('tools=[{"a": 1, "a": 2}]', "duplicate key"),
        ("chat_template_kwargs=[1]", "JSON object"),
    ],
)
def test_invalid_chat_value_is_rejected(argument, expected_message):
    with pytest.raises(UserError, match=expected_message):
        compose([argument])


@pytest.mark.parametrize(
    ("argument", "expected_variables"),
    [
        ("chat_template_kwargs.a=False", {"a": False}),
        ("+chat_template_kwargs.path=Hi, ${x}", {"path": "Hi, ${x}"}),
        ('chat_template_kwargs.a="1.10"', {"a": "1.10"}),
        ('chat_template_kwargs={"a": 2, "b": {"c d": ["${x}", "???"]}}', {"a": 2, "b": {"c d": ["${x}", "???"]}}),
        ("chat_template_kwargs={a:false}", {"a": False}),
    ],
)
def test_template_variables_merge_with_experiment(argument, expected_variables):
    experiment = write_experiment("chat_template_kwargs:\n  a: true\n  z: ${seed}")
    assert compose([argument])["chat_template_kwargs"] == expected_variables
    assert compose([experiment, argument])["chat_template_kwargs"] == {"a": True, "z": "${seed}"} | expected_variables


def test_experiment_keeps_text_and_interpolates_paths():
    text = "system: no\nstop: [1.10, 007]\nprompt_template: '${a} {b}'\nprompts: 1e3\n"
    text += "task:\n  served_model_name: 1.10\noutput_dir: out/${task.served_model_name}/${model.path}"
    config = compose(["task=serve", write_experiment(text), "model.path=${x}"])
    values = [config[key] for key in ("system", "stop", "prompt_template", "prompts", "output_dir")]
    assert values == ["no", ["1.10", "007"], "${a} {b}", "1e3", "out/1.10/${x}"]


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "\\${x} ${", "1e3", "???"])
def test_formatted_experiment_composes_to_same_config(text):
    keys = "prompts", "system", "model.revision", "chat_template_kwargs.a", "task.served_model_name"
    config = compose(["task=serve", f"tools={json.dumps(TOOLS)}", *(f"{key}={text}" for key in keys)])
    Path("repeat.yaml").write_text(format_experiment(config, {"task": "serve"}, "A comment."))
    assert config["task"]["served_model_name"] == text
    assert compose(["experiment=repeat.yaml"]) == config


def test_standard_input_has_size_limit(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a" * (2**26 + 1))))
    with pytest.raises(UserError, match="standard input exceeds the limit of 64 MiB"):
        compose(["prompt=-"])
