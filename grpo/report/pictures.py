"""The pictures of the groups that the page shows, each held once, for as long as there is room."""

import base64
from collections.abc import Sequence
from itertools import chain, zip_longest

from grpo.report.groups import coarse_to_fine
from grpo.report.runs import Json, LoggedRun
from grpo.runtime.thumbnails import THUMBNAILS, read_thumbnail

_BYTES = 8_000_000  # in the page, for all runs


def pictures(runs: Sequence[LoggedRun], collections: Sequence[Json]) -> dict[str, str]:
    """The thumbnails as `data:` URLs, by their digests. If not all fit, those that do span each collection."""
    folders = [run.path for run in runs if (run.path / THUMBNAILS).is_dir()]
    urls = {}
    room = _BYTES
    for digest in _in_order_of_need(collections):
        files = (read_thumbnail(folder, digest) for folder in folders)
        file = next(filter(None, files), None)
        if not file:
            continue
        url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
        room -= len(digest) + len(url)
        if room < 0:
            break
        urls[digest] = url
    return urls


def _in_order_of_need(collections: Sequence[Json]) -> list[str]:
    """Each digest once. The collections take turns, and each gives its first and last groups, then its middle one..."""
    spread = []
    for collection in collections:
        groups = list(filter(None, map(_digests, collection["groups"])))
        if groups:
            spread.append([groups[index] for index in coarse_to_fine(len(groups))])
    in_turns = chain.from_iterable(zip_longest(*spread, fillvalue=()))
    return list(dict.fromkeys(chain.from_iterable(in_turns)))


def _digests(group: Json) -> list[str]:
    """The pictures of a group's prompt, and those that its episodes have of their own."""
    parts = [group, *(part for one in group["responses"] for part in (one.get("opening", {}), one))]
    return [digest for part in parts for digest in part.get("images", ())]
