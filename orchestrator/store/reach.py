"""Whether another machine can use what a launcher does."""

import os

from orchestrator.store import layout
from orchestrator.store.errors import StoreError
from orchestrator.store.files import Files


def what_is_unseen(store: str, proof: str, paths: list[str]) -> str | None:
    """`proof` is a file that the launcher has just written to the store, and `paths` are data and weights."""
    try:
        files = Files(store)
        if files.read(proof) is None:
            return f"does not see the store {files}. Put it on a file system that all nodes share, or at s3:// or gs://"
        files.write(probe := layout.new_probe(), b"")
        files.delete(probe)
    except StoreError as error:
        return f"cannot use the store: {error}".rstrip(".")
    unseen = next((path for path in paths if not os.access(path, os.R_OK)), None)
    return unseen and f"cannot read {unseen}. Mount or copy it to the same path on every node"
