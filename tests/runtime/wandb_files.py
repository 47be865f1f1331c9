"""Reads what wandb's offline mode stores for upload."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
ENDS_A_RECORD = (1, 4)


def records(path):
    """The file is a LevelDB log: blocks of chunks, each with a checksum, a length and a kind."""
    content = path.read_bytes()
    place, record = HEADER, b""
    while place + HEADER <= len(content):
        if BLOCK - place % BLOCK < HEADER:
            place += BLOCK - place % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record += content[place + HEADER : place + HEADER + length]
        place += HEADER + length
        if kind in ENDS_A_RECORD:
            yield Record.FromString(record)
            record = b""


def wandb_runs(folder):
    """Each run's rows by step, oldest run first. As on wandb's server, a step that is not new is ignored."""
    runs = {}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        rows = runs.setdefault(path.stem.removeprefix("run-"), {})
        for history in (record.history for record in records(path) if record.HasField("history")):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            if history.step.num > max(rows, default=-1):
                rows[history.step.num] = row
    return runs
