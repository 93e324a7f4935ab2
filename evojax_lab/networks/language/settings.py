"""The JSON files of a model's folder, and the refusal of settings that are not implemented."""

import json
from collections.abc import Mapping
from typing import Any

Files = dict[str, str]  # the text of each file, by its name
Settings = dict[str, Any]
Supported = Mapping[str, tuple[Any, ...]]  # for each setting, the values that are implemented


def read_json(files: Files, name: str) -> Settings:
    """Return the settings in a file, which are none if it is absent."""
    try:
        return dict(json.loads(files.get(name, "{}")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The model's {name} is damaged ({error}). Restore the file.") from error


def changed(files: Files, name: str, changes: Settings) -> Files:
    """Return the files with `changes` to the settings in one of them."""
    return files | {name: json.dumps(read_json(files, name) | changes, indent=2)}


def without_nulls(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if value is not None}


def unsupported(settings: Settings, supported: Supported) -> list[str]:
    """Return the names of the settings whose values are not implemented."""
    given = without_nulls(settings)
    return [name for name in supported if name in given and given[name] not in supported[name]]


def require_supported(file: str, settings: Settings, supported: Supported) -> None:
    for name in unsupported(settings, supported):
        allowed = " or ".join(map(repr, supported[name]))
        choice = f"with {allowed}" if allowed else "without it"
        raise ValueError(
            f"The model's {file} has {name}={settings[name]!r}, which is not supported. Choose a "
            f"model {choice}, or if this one can do without, change the setting in a local copy."
        )
