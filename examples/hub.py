"""Pretrained models' files, from the Hugging Face hub or from a folder."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub as hub


class ModelError(Exception):
    """The message names the model and the cause."""


def fetch(repository: str, name: str) -> Path:
    """Return a file of the Hugging Face hub, with no request if it is in the cache."""
    if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
        return Path(cached)
    try:
        # One quick request first: with no network, a download keeps retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=5)
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # the types belong to whichever HTTP client the hub's version uses
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConnectionError(f"cannot fetch {repository}/{name} from the hub ({cause})") from error


def read_file(model: str, name: str, parse: Callable[[Path], Any]) -> Any:
    """Return what `parse` makes of a file of `model`, which is a folder or a name on the hub."""
    folder = Path(model)
    if not folder.is_dir() and (folder.exists() or model[:1] in "./~" or model.count("/") > 1):
        raise ModelError(f"{model}: no such folder")
    try:
        return parse(folder / name if folder.is_dir() else fetch(model, name))
    except ConnectionError as error:
        raise ModelError(f"{model} is not a folder, and {error}") from error
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(f"{model}: cannot read {name} ({error})") from error


def read_config(model: str, usual: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of `model`. One that departs from `usual` is for some other network."""
    config = read_file(model, "config.json", lambda path: dict(json.loads(path.read_bytes())))
    for key, value in usual.items():
        if config.get(key, value) != value:
            raise ModelError(f"{model}: its {key} is {config[key]!r}; this example needs {value!r}")
    return config
