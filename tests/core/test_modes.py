import pytest
import yaml

from specpipe.core.modes import PREDICATES, Mode
from support import make_job, shared_vectors


def test_mode_flags_match_published_vectors():
    vectors = shared_vectors("mode_flags.json")
    assert {name: int(modes) for name, modes in PREDICATES.items()} == vectors["predicate_masks"]
    assert [mode.describe() for mode in Mode] == vectors["modes"]
    for state in vectors["raw_states"]:
        assert [name for name, is_true in Mode(state["value"]).predicates.items() if is_true] == state[
            "true_predicates"
        ]


@pytest.mark.parametrize(
    ("overrides", "label", "value", "true_predicates"),
    [
        ("mode=none", "None", 1, 0),
        ("tree.max_nodes=0", "None", 1, 0),
        ("mode=external tree=chain", "DraftTokensExternal", 2, 1),
        ("mode=ngram_mod", "DraftTokensExternal", 2, 1),
        ("mode=lookahead", "LookaheadDecoding", 8, 6),
        ("mode=recall", "ExplicitDraftTokens", 16, 6),
    ],
)
def test_mode_is_derived_from_built_stages(overrides, label, value, true_predicates):
    mode = make_job("no/model", *overrides.split()).stages.mode
    assert (mode.label, mode, sum(mode.predicates.values())) == (label, value, true_predicates)


def test_describe_task_reads_no_weights(tiny, tmp_path, command):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    tree = "tree=choices", "tree.choices=[[0],[1],[0,0],[0,2]]"
    code, out, _ = command("task=describe", f"model.path={tmp_path}", *tree, "logits=sample", "logits.top_k=4")
    report = yaml.safe_load(out)
    assert code == 0
    assert report["speculative_decoding_mode"]["predicates"]["requiresAttentionMask"]
    assert report["tree_tensors"]["packed_mask"] == [[1], [3], [5], [11], [19]]
    assert report["tree_drawing"] == "0 root\n├─ 1 [0]\n│  ├─ 3 [0, 0]\n│  └─ 4 [0, 2]\n└─ 2 [1]\n"
    assert report["logits"] == ["top_k"]
    assert report["memory_mb"]["weights"] == round((tiny / "model.safetensors").stat().st_size / 1e6, 1)
