"""The config keys whose values Hydra's override grammar would reject or alter."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
GROUPS = ("task", "model", "runtime", "drafter", "tree", "verifier", "logits", "cache")  # groups with keys

LIST_KEYS = ("stop", "logits.bad_words")
TEXT_KEYS = (
    *("prompt", "prompt_template", "system", "prediction", "task.served_model_name"),
    *("logits.json_schema", "logits.regex", "logits.grammar", *LIST_KEYS),
)
INPUT_KEYS = ("prompts", "path", "cost_curve", "corpus", "load_memory", "tools")  # input paths, in any group
PATH_KEYS = (*INPUT_KEYS, "output_dir", "data_dir", "revision", "save_memory", "address")
SHARED_KEYS = ("tree.max_nodes", "tree.max_depth", "drafter.memory")  # every option of their group has them
REQUIRED_PATH_KEYS = ("output_dir", "model.path")  # they cannot be null
TEMPLATE_KWARGS_KEY = "chat_template_kwargs"


def is_path_key(name: str) -> bool:
    group, _, key = name.rpartition(".")
    if key == "tools":
        return not group
    return key in PATH_KEYS and not name.startswith(("hydra.", "~", f"{TEMPLATE_KWARGS_KEY}."))


def force_option_key(key: str) -> str:
    """Prefix an option-specific key with ++, so that a job whose option lacks it fails without ending the sweep."""
    is_option_specific = (
        key.startswith(("task.", "drafter.", "tree.", "verifier.", "cache.", f"{TEMPLATE_KWARGS_KEY}."))
        and key not in SHARED_KEYS
    )
    return f"++{key}" if is_option_specific else key
