"""task=export: its own commands give the config again, and other engines get their closest settings."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from specpipe.config.compose import compose
from specpipe.config.overrides import resolve_paths
from specpipe.core.errors import UserError
from specpipe.head.stored import FILE_NAME
from specpipe.report.engine_flags import ENGINE_BUILDERS, build_commands, build_plan
from specpipe.report.shell import format_comment, quote_argument
from support import ROOT, read_lines, write_lines

TEXT = 'It\'s "$HOME", ${x}, `id`\n# -m \\n \x1b[0m'


def split_commands(text):
    """A real shell splits the output into words."""
    script = 'specpipe() { printf "%s\\0" "$@"; printf "\\1"; }\n' + text
    output = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=True).stdout
    return [command.split("\0")[:-1] for command in output.split("\1")[:-1]]


@pytest.mark.parametrize(
    "overrides",
    [
        ["mode=none", f"prompt={TEXT}", f"system={TEXT}", 'stop=["a,b","\\n"]', "logits.logit_bias={3:1.5}"],
        [
            "mode=prompt_lookup",
            "tree=eagle",
            "verifier=typical",
            "cache=window",
            "logits=sample",
            "runtime.weights=int8",
        ],
        ["mode=lookahead", "drafter.window=3", 'tools=[{"a":"${b}"}]', "chat_template_kwargs.enable_thinking=false"],
        ["drafter=merged", "+drafter@drafter.sources.a=recall", "tree=choices", "tree.choices=[[0],[1],[0,0]]"],
        ["drafter=custom", "drafter._target_=support.Oracle", "+drafter.rank=1", 'logits.json_schema={"const": "a"}'],
    ],
)
def test_the_commands_compose_to_the_given_config(command, tiny, overrides):
    code, out, err = command("task=export", *overrides)
    assert (code, "\x1b" in out) == (0, False), err
    generating, serving = map(compose, split_commands(out))
    expected = compose([f"model.path={tiny}", "max_new_tokens=8", "prompt=Why is the sky blue?", *overrides])
    assert generating == expected
    differing_keys = {key for key in expected if serving[key] != expected[key]}
    assert differing_keys == {"task", "prompt", "max_new_tokens"}


def test_the_winner_of_a_sweep_runs_from_another_directory(command, monkeypatch):
    write_lines("a, b.jsonl", [{"prompt": "One"}, {"prompt": "Two"}])
    slow = "drafter._target_=specpipe.drafter.NoDrafter,support.SlowDrafter"
    arguments = "task=bench", "drafter=custom", slow, "prompts=a, b.jsonl", "max_new_tokens=3", "output_dir=sweep"
    assert command("-m", *arguments)[0] == 0
    Path("other").mkdir()
    monkeypatch.chdir("other")
    code, out, err = command("task=export", "output_dir=../sweep", uses_defaults=False)
    assert (code, out.startswith("# The best job is ../sweep/0"), "mode=none" in out) == (0, True, True), err
    assert command(*split_commands(out)[0], "output_dir=run")[0] == 0
    outputs = [[line["token_ids"] for line in read_lines(f"{path}/results.jsonl")] for path in ("run", "../sweep/0")]
    assert outputs[0] == outputs[1]
    assert "remove mode=none" in command("task=export", "output_dir=../sweep", "mode=none", uses_defaults=False)[2]
    assert command("task=export", "output_dir=absent", uses_defaults=False)[0] == 1


@pytest.mark.parametrize("version", ["v2", "v3", "v4"])
@pytest.mark.parametrize("engine", ["specpipe", *ENGINE_BUILDERS])
def test_a_stored_directory_is_exported_without_its_model(command, version, engine):
    directory = ROOT / "tests" / "stored" / version
    code, out, err = command("task=export", f"output_dir={directory}", f"task.engine={engine}", uses_defaults=False)
    assert code == 0, err
    assert ("lacks the recall drafter" in out and "has not been measured" in out) != (engine == "specpipe")


def export_eagle(engine, path="owner/head"):
    config = compose(["model.path=owner/model", "mode=eagle", "tree=dynamic", "tree.top_k=4", "cache.reuse=false"])
    drafter = {"name": "eagle", "kind": "eagle3", "path": path, "depth": 8}
    plan = build_plan(config, {"drafter": drafter, "tree": {"name": "dynamic", "max_nodes": 15, "max_depth": 5}})
    return build_commands(engine, plan, ["stop", "tree.top_k"]), " ".join(plan.notes)


def test_an_eagle_tree_in_each_engine():
    (vllm,), notes = export_eagle("vllm")
    assert vllm[:-1] == ["vllm", "serve", "owner/model", "--no-enable-prefix-caching", "--speculative-config"]
    assert json.loads(vllm[-1]) == {"method": "eagle3", "model": "owner/head", "num_speculative_tokens": 5}
    assert ("a chain of 5" in notes, "applies: stop." in notes) == (True, True)
    assert shlex.join(export_eagle("sglang")[0][0]).endswith(
        "--speculative-algorithm EAGLE3 --speculative-draft-model-path owner/head --speculative-num-steps 5 "
        "--speculative-eagle-topk 4 --speculative-num-draft-tokens 16"
    )
    assert yaml.safe_load(export_eagle("trtllm")[0][0][2])["speculative_config"] == {
        **{"decoding_type": "Eagle3", "max_draft_len": 5, "speculative_model": "owner/head"},
        **{"use_dynamic_tree": True, "dynamic_tree_max_topK": 4, "max_total_draft_tokens": 15},
    }
    assert shlex.join(export_eagle("llama.cpp")[0][0]).endswith(
        "--spec-type draft-eagle3 --spec-draft-model ./head.gguf --spec-draft-n-max 5"
    )


def test_a_head_in_our_own_format_is_not_passed_to_another_engine():
    (vllm,), notes = export_eagle("vllm", "heads/eagle.safetensors")
    assert (json.loads(vllm[-1])["method"], "task.export=true" in notes) == ("suffix", True)


def test_head_directory_in_specpipe_format_is_not_exported(tmp_path):
    (tmp_path / FILE_NAME).touch()
    assert json.loads(export_eagle("vllm", str(tmp_path))[0][0][-1])["method"] == "suffix"


def test_llama_cpp_conversion_of_a_head_names_the_target():
    assert "owner/head --target-model-dir owner/model --outfile ./head.gguf" in export_eagle("llama.cpp")[1]


def test_sampled_run_with_a_drawn_seed_is_reproduced(command):
    assert command("prompt=a", "mode=none", "logits.temperature=5", "output_dir=first")[0] == 0
    out = command("task=export", "output_dir=first", uses_defaults=False)[1]
    assert command(*split_commands(out)[0], "output_dir=second")[0] == 0
    assert read_lines("second/results.jsonl")[0]["token_ids"] == read_lines("first/results.jsonl")[0]["token_ids"]


@pytest.mark.parametrize("version", ["v1", "v3"])
def test_older_run_keeps_its_logits_defaults(command, version):
    out = command("task=export", f"output_dir={ROOT / 'tests' / 'stored' / version}", uses_defaults=False)[1]
    assert compose(split_commands(out)[0])["logits"]["ignore_model_keys"] is True


def test_tune_directory_is_exported_without_its_model(command, monkeypatch):
    assert command("task=tune", "mode=ngram_mod", "prompt=a", "task.settings={}", "output_dir=fit")[0] == 0
    monkeypatch.delattr("specpipe.config.job.ModelInfo")
    assert command("task=export", "task.engine=vllm", "output_dir=fit", uses_defaults=False)[0] == 0
    out = command("task=export", "output_dir=fit", uses_defaults=False)[1]
    assert compose(split_commands(out)[0])["tree"] == compose(["experiment=fit/tuned.yaml"])["tree"]


def test_command_passes_custom_code_directory_and_dash_prompt(command):
    Path("dash.yaml").write_text('# @package _global_\nprompt: "-"\n')
    out = command("task=export", "experiment=dash.yaml", "drafter=custom", "drafter._target_=support.SlowDrafter")[1]
    script = 'PYTHONPATH=first; specpipe() { echo "$PYTHONPATH $(cat)"; }\n' + out
    output = subprocess.check_output(["bash", "-ec", script], cwd="/", input="", text=True)
    assert output.splitlines()[0] == f"first:{Path.cwd()} -"


def test_arguments_and_comments_stay_on_one_printable_line():
    text = TEXT + "\r\u2028!é" + os.fsdecode(b"\xff")
    lines = format_comment(f"{text}\necho comment"), f"printf %s {quote_argument(text)}"
    assert all(line.isprintable() for line in lines)
    assert subprocess.check_output(["bash", "-ec", "\n".join(lines)]) == os.fsencode(text)
    with pytest.raises(UserError, match="NUL"):
        quote_argument("a\0")


def test_grammar_text_with_a_leading_tilde_is_not_a_path(tmp_path):
    config = {"logits": {"grammar": "~no such user"}}
    assert resolve_paths(config, tmp_path) == config
