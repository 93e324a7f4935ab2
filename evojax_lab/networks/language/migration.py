"""Brings the language model in a saved solution up to date, so that it replies as it was scored.

Version 1 took `tokenizer.json` as it stood, and only the end tokens of the settings for generation.
"""

import json
from typing import Any

from evojax_lab.networks.language import decoding
from evojax_lab.networks.language.settings import Files, read_json

VERSION = 2

# Settings that version 1 did not read, and that now take effect or are refused.
_UNREAD_IN_CONFIG = (
    "attention_chunk_size",
    "configuration_files",
    "is_causal",
    "is_encoder_decoder",
    "kv_sharing_modes",
    "layer_types",
    "original_max_position_embeddings",
    "per_layer_config",
    "sliding_window",
    "transformers_weights",
)


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a model's description in the newest version."""
    version = saved.get("text_version", 1)
    if version > VERSION:
        raise ValueError(
            f"This solution's language model has format version {version}, but this evojax_lab "
            f"reads up to {VERSION}. Upgrade evojax_lab."
        )
    if version == VERSION:
        return saved
    return saved | {"files": _as_version_1_read(saved["files"]), "date": None}


def _as_version_1_read(files: Files) -> Files:
    """Return files that say only what version 1 took from them."""
    config = read_json(files, "config.json")
    for name in _UNREAD_IN_CONFIG:
        config.pop(name, None)
    if rope := config.get("rope_parameters"):
        config.pop("rope_scaling", None)
        config["rope_parameters"] = {x: y for x, y in rope.items() if not isinstance(y, dict)}
    ends = read_json(files, decoding.FILE).get("eos_token_id", config.get("eos_token_id"))
    given = read_json(files, "special_tokens_map.json") | read_json(files, "tokenizer_config.json")
    for_template = {x: y for x, y in given.items() if x.endswith("_token") or x == "chat_template"}
    as_it_stands = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": {}}
    settings = {
        "config.json": config,
        decoding.FILE: {"eos_token_id": ends},
        "tokenizer_config.json": for_template | as_it_stands,
    }
    return files | {name: json.dumps(x, indent=2) for name, x in settings.items()}
