"""Numbers the groups of logs without keeping their names."""

import hashlib
from collections import defaultdict

_NUMBER_BYTES = 4


class GroupNumbers:
    """Numbers groups from 0, in the order of their first episodes.

    A log can have millions of groups. A dict of their names would take over 130 bytes for each, and this takes 12:
    eight bytes of the name's hash and then the number, in one of 65,536 buckets that two further bytes choose.
    """

    def __init__(self) -> None:
        self._buckets: defaultdict[bytes, bytearray] = defaultdict(bytearray)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def number_of(self, group: str) -> int:
        """Return the group's number. A new group gets the next one."""
        digest = hashlib.blake2b(group.encode(), digest_size=10).digest()
        bucket, key = self._buckets[digest[:2]], digest[2:]
        if key not in bucket:
            bucket += key + self._count.to_bytes(_NUMBER_BYTES)
            self._count += 1
        start = bucket.index(key) + len(key)
        return int.from_bytes(bucket[start : start + _NUMBER_BYTES])
