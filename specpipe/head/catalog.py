"""Resolves `drafter.path` to a head: an explicit path, an installed or shipped head, or a preset."""

import logging
import os
from pathlib import Path

from ..core.errors import UserError, prefix_errors
from ..model.info import ModelInfo
from ..model.loader.checkpoint import CheckpointFiles
from ..model.loader.random import RANDOM_PREFIX
from .published import read_published_head
from .random import create_random_head, create_random_specs
from .spec import HeadCheckpoint
from .stored import FILE_NAME, get_target_sizes, read_head, read_header
from .table import Method, get_head_class

log = logging.getLogger(__name__)

SCORED_DEPTH_COUNT = 3
SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")

# Keyed by the last component of the target's name, in lower case. The first method is the default.
PRESETS: dict[str, dict[Method, str]] = {
    "llama-3.1-8b-instruct": {"eagle": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"},
    "meta-llama-3.1-8b-instruct": {"eagle": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"},
    "qwen3-8b": {"dflash": "z-lab/Qwen3-8B-DFlash-b16"},
    "qwen3-4b": {"dflash": "z-lab/Qwen3-4B-DFlash-b16"},
    **{f"llama-2-{size}b-chat-hf": {"eagle": f"yuhuili/EAGLE-llama2-chat-{size}B"} for size in (7, 13, 70)},
    **{
        f"vicuna-{size}b-v1.3": {
            "eagle": f"yuhuili/EAGLE-Vicuna-{size}B-v1.3",
            "medusa": f"FasterDecoding/medusa-vicuna-{size}b-v1.3",
        }
        for size in (7, 13, 33)
    },
}


def get_install_directory() -> Path:
    """It is separate from the cache directory, because a trained head is expensive to recreate."""
    base = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return Path(os.environ.get("SPECPIPE_HEADS") or base / "specpipe" / "heads")


def find_native_file(files: CheckpointFiles) -> Path | None:
    """Return the head's file in specpipe's own format, or None if it has a published layout."""
    local_path = Path(files.path).expanduser()
    return local_path if local_path.is_file() else files.find_file(FILE_NAME)


def open_head(path: str, revision: str | None, target: ModelInfo) -> HeadCheckpoint:
    if path.startswith(RANDOM_PREFIX):
        return create_random_head(path, target.spec)
    files = CheckpointFiles(path, revision, group="drafter")
    native_path = find_native_file(files)
    head = read_head(native_path, files.label, target) if native_path else read_published_head(files, target)
    for name, tensor in head.tensors.items():
        head.validate_tensor(name, tensor)
    with prefix_errors(head.label):
        get_head_class(head.spec).validate_checkpoint(head, target.spec)
    return head


def find_best_installed(target: ModelInfo, method: Method | None, min_acceptance: float = 0.0) -> str | None:
    """Return the installed or shipped head for the target's weights that has the highest held-out acceptance."""
    scores, directories = {}, (get_install_directory(), SHIPPED_DIRECTORY)
    for path in (path for directory in directories for path in sorted(directory.glob("*.safetensors"))):
        try:
            header = read_header(path)
        except UserError as error:
            log.warning("skipping a head: %s", error)
            continue
        if (
            header.target_sizes == get_target_sizes(target)
            and method in (None, header.spec.method)
            and sum(header.acceptance_by_depth[:1]) >= min_acceptance
            and header.fingerprint == target.fingerprint
        ):
            scores[str(path)] = sum(header.acceptance_by_depth[:SCORED_DEPTH_COUNT])
    return max(scores, key=scores.__getitem__, default=None)


def find_preset(target: ModelInfo, method: Method | None) -> str | None:
    if target.checkpoint.is_random:
        path = f"{RANDOM_PREFIX}{method}"
        return path if path in create_random_specs(target.spec) else None
    presets = PRESETS.get(Path(target.checkpoint.path).name.lower(), {})
    return presets.get(method) if method else next(iter(presets.values()), None)
