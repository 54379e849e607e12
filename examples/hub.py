"""Pretrained models' files, from the Hugging Face hub."""

from pathlib import Path

import huggingface_hub as hub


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
