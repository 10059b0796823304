"""Content digests of the files that determine a model's output."""

from ..core.disk_cache import hash_file_cached
from .info import ModelInfo
from .tokenizer import OPTIONAL_FILES, VOCABULARY_FILES

CONFIG_FILES = ("config.json", "generation_config.json")


def hash_model_files(model_info: ModelInfo) -> dict[str, str]:
    """Return a digest for each file name. Files that are never read, such as README.md, are excluded."""
    checkpoint = model_info.checkpoint
    if checkpoint.is_random:
        return {"random weights": checkpoint.path}
    vocabulary_name = next(filter(checkpoint.find_file, VOCABULARY_FILES), None)
    names = *CONFIG_FILES, *((vocabulary_name, *OPTIONAL_FILES) if vocabulary_name else ())
    paths = {name: checkpoint.find_file(name) for name in names} | {path.name: path for path in checkpoint.weight_files}
    return {name: hash_file_cached(path) for name, path in paths.items() if path}
