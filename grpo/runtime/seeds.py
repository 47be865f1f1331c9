"""Seeds follow from what they are for, so no generator's state needs saving and no two uses share a stream."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed, such as `derive_seed(run_seed, "train", group_id, response_index)`."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
