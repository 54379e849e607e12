"""The routes that tuning has chosen, which are kept on disk."""

import json

from anydnn import disk, engines
from anydnn.select.routes import Search


def recall(search: Search) -> str | None:
    """The name of the route that won when this problem was tuned."""
    known = _load(search)
    return known.get(_versions(search)) if known else None


def remember(search: Search, name: str) -> None:
    disk.store(_key(search), json.dumps(_load(search) | {_versions(search): name}).encode())


def _load(search: Search) -> dict[str, str]:
    """The winners by the libraries' versions. To ask for those loads the libraries."""
    entry = disk.load(_key(search))
    return json.loads(entry) if entry else {}


def _key(search: Search) -> str:
    device, options = search.target
    conditions = (device.model, device.multiprocessors, options.tf32, options.workspace_limit)
    return repr(("checked tuning", search.problem, conditions))


def _versions(search: Search) -> str:
    families = dict.fromkeys(engine.family for engine in search.engines)
    return repr([(family, engines.version(family)) for family in families])
