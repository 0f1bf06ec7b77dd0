"""Links chain records in the plain way that docs/reference/audit-format.md describes."""

import hashlib

from gateline.core.chain import serialize_canonical


def link_record(event, head):
    record = {**event, "v": 1, "seq": head.seq + 1, "prev": head.hash}
    record["hash"] = hashlib.sha256(serialize_canonical(record)).hexdigest()
    return record
