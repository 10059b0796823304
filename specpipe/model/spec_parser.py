"""Builds a `ModelSpec` from config.json and the layer table, through the disk cache."""

from dataclasses import asdict
from typing import Any

from specpipe_kernels.tensors import Activation

from ..core.disk_cache import get_or_compute_json, make_entry_name
from ..core.errors import UserError, prefix_errors
from ..core.model_spec import ModelSpec, restore_tuples
from .families import Family
from .layers.table import MIXER_CLASSES
from .loader.checkpoint import Checkpoint
from .loader.config import FEATURES, find_family, load_config, read_layer_types, read_model_spec


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    raw_config, generation_config = checkpoint.config, checkpoint.read_optional_json("generation_config.json")
    with prefix_errors(checkpoint.label):
        family = find_family(raw_config)
        if isinstance(raw_config.get("text_config"), dict):
            outer_keys = ("eos_token_id", "dtype", "torch_dtype", *FEATURES)
            raw_config = raw_config["text_config"] | {key: raw_config[key] for key in outer_keys if key in raw_config}
        return parse_spec(family, raw_config, generation_config)


def parse_spec(family: Family, raw_config: dict[str, Any], generation_config: dict[str, Any]) -> ModelSpec:
    """transformers is imported only if the result is not in the disk cache."""
    name = make_entry_name("spec", [repr(family), raw_config, generation_config], ("transformers", "torch"))
    try:
        fields = get_or_compute_json(lambda: name, lambda: asdict(_build_spec(family, raw_config, generation_config)))
        return _decode_spec(fields)
    except UserError:
        raise
    except Exception as error:  # transformers raises several exception types
        raise UserError(f"config.json is not valid: {' '.join(str(error).split())}") from None


def _build_spec(family: Family, raw_config: dict[str, Any], generation_config: dict[str, Any]) -> ModelSpec:
    reader = load_config(family, raw_config)
    mixers = tuple(
        MIXER_CLASSES[layer_type].parse_spec(reader, layer_type, index)
        for index, layer_type in enumerate(read_layer_types(reader, family))
    )
    return read_model_spec(reader, family, mixers, generation_config)


def _decode_spec(fields: dict[str, Any]) -> ModelSpec:
    """Invert `dataclasses.asdict` and a JSON round trip."""
    mixers = tuple(MIXER_CLASSES[mixer["layer_type"]].spec_class.from_json(mixer) for mixer in fields["mixers"])
    return ModelSpec(**restore_tuples(fields | {"mixers": mixers, "activation": Activation(fields["activation"])}))
