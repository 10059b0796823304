import pytest

from specpipe import UserError
from specpipe.config.compose import compose
from specpipe.config.job import Job
from specpipe.config.keys import CONF
from specpipe.config.parts import build_part
from specpipe.task import Task

OPTIONS = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml"))]
REQUIRED_OVERRIDES = {
    "drafter=custom": "drafter._target_=support.Oracle",
    "drafter=lookahead": "tree=lookahead",
    "drafter=merged": "+drafter@drafter.sources.a=recall",
    "tree=lookahead": "drafter=lookahead",
    "verifier=block": "tree=chain",
}


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_builds_and_accepts_tree_limits(option):
    job = Job(compose([option, REQUIRED_OVERRIDES.get(option, "seed=0"), "tree.max_nodes=3", "tree.max_depth=2"]))
    assert isinstance(build_part("task", job.config.task, Task), Task)
    assert job.stages.tree.max_nodes <= 3
    assert job.stages.tree.max_depth <= 2


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("tree.max_node=3", "unknown key tree.max_node"),
        ("+tree.max_node=3", "unknown key tree.max_node"),
        ("+temprature=1", "unknown key temprature"),
        ("+verifier.strict=1", "unknown key verifier.strict"),
        ("mode=fast", "mode=fast does not exist; choose from .*recall"),
        ("temperature=0.7", "write logits.temperature"),
        ("model=an/id", "as model.path=an/id"),
        ("tree.max_nodes=-1", "tree.max_nodes: should be greater than or equal to 0"),
        ("tree.max_nodes=true", "tree.max_nodes: should be a valid integer"),
        ("tree.max_nodes=100000", "tree.max_nodes: should be less"),
        ("logits.temperature=hot", "logits.temperature"),
        ("logits.temperature=nan", "logits.temperature"),
        ("logits.top_p=1.5", "logits.top_p"),
        ("runtime.backend=cuda", "runtime.backend: should be 'auto', 'torch'"),
        ("runtime.threads=0", "runtime.threads"),
        ("drafter.memory=forever", "drafter.memory"),
        ("drafter._target_=no.such.Class", "drafter._target_: cannot import"),
        ("tree._target_=specpipe.verifier.Match", "not a subclass"),
        ("max_new_tokens=0", "max_new_tokens"),
        ("seed=-1", "seed"),
        ("mode=true", "check each group's option"),
        ("seed=1,2", "add -m"),
        ("logits.order=[top_k,heat]", "order has 'heat'"),
        ("+logits.custom.f._target_=math.floor", "logits.custom.f cannot be called with"),
        ("logits.json_schema=absent.json", "logits.json_schema: cannot read"),
        ("What is this?", "cannot parse"),
    ],
)
def test_invalid_key_or_value_is_named_in_error(override, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Job(compose([override]))


@pytest.mark.parametrize(
    "text", ["Hi!", "café", "1.10", "a, b", "${oc.env:HOME}", "${", "???", "null", "'q' \"r\" \\n\n="]
)
def test_text_values_are_not_parsed(text):
    config = Job(compose([f"prompt={text}", f"system={text}"])).config
    assert config.prompt == config.system == text


@pytest.mark.parametrize(
    ("value", "expected_stops"),
    [
        (r"\n\n", ["\n\n"]),
        ("a, b", ["a, b"]),
        ("1.10", ["1.10"]),
        (r'["\n", "a,b"]', ["\n", "a,b"]),
        (r"[###, \nQ:]", ["###", "\nQ:"]),
        ("['a,b', 'c']", ["a,b", "c"]),
        ("[1.10,null]", ["1.10", "null"]),
        ("[]", []),
    ],
)
def test_stop_accepts_string_or_list(value, expected_stops):
    assert Job(compose([f"stop={value}"])).options.stop_strings == expected_stops


def test_precedence_is_command_line_then_experiment_then_mode(tmp_path):
    path = tmp_path / "my café.yaml"
    text = "# @package _global_\ndefaults:\n  - override /tree: chain\nprompt: ${ x\nseed: 3\n"
    text += "logits:\n  temperature: 1\n  min_p: 1e-3\n"
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    job = Job(compose([f"experiment={path}", "mode=recall", "seed=4"]))
    assert (job.stages.tree.name, job.seed, job.config.prompt, job.config.logits.min_p) == ("chain", 4, "${ x", 0.001)
    assert Job(compose([f"experiment={path}", "tree=dynamic"])).stages.tree.name == "dynamic"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("seed: 1", "@package _global_"),
        ("# @package _global_\ntree:\n  max_node: 1", "unknown key tree.max_node"),
        ("# @package _global_\nmax_tokens: 1", "unknown key max_tokens"),
        ("# @package _global_\nmode: none", "override /mode: none"),
        ("# @package _global_\nseed: ]", "not valid YAML.*line 2"),
    ],
)
def test_invalid_experiment_file_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=expected_message):
        Job(compose([f"experiment={tmp_path}/mine.yaml"]))


@pytest.mark.parametrize(
    ("overrides", "expected_hint"),
    [
        ("verifier=block", "use tree=chain or tree.top_k=1, or verifier=traversal"),
        ("verifier=block tree=medusa", "use tree=chain"),
        ("verifier=block mode=lookahead", "use drafter.guesses=1"),
        ("mode=lookahead tree=dynamic", "use tree=lookahead"),
        ("mode=recall tree=lookahead", "use tree=auto"),
        ("mode=ngram_mod tree=medusa", "use tree=chain or tree=auto"),
        ("drafter=merged +drafter@drafter.sources.x=lookahead", "use mode=lookahead"),
        ("drafter=merged", "add one with"),
        ("mode=lookahead drafter.ngram=1", "drafter.window=1 and drafter.guesses=0"),
        ("drafter.memory=request drafter.save_memory=m", "require drafter.memory=run"),
        ("logits.top_k=3 logits=sample logits.order=[top_p]", "top_k is set, so order must list it"),
        ("logits.regex=a logits.ignore_eos=true", "ignore_eos cannot be set"),
    ],
)
def test_incompatible_options_are_rejected_with_hint(overrides, expected_hint):
    with pytest.raises(UserError, match=expected_hint):
        Job(compose(["model.path=no/model", *overrides.split()]))
