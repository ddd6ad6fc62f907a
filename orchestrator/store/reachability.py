"""Checks that a cluster's node can reach the same store, data and weights as the launcher."""

import os

from orchestrator.store import layout
from orchestrator.store.errors import StoreError
from orchestrator.store.files import Files


def describe_unreachable(store: str, proof: str, paths: list[str]) -> str | None:
    """Describe the first thing that this machine cannot reach, or return None if it can reach everything.

    Args:
        store: The store's path or URI, which must be readable and writable.
        proof: A file that the main process has just written to the store. Seeing it shows that the store is the same.
        paths: The files and folders of data and weights, which must be readable.
    """
    try:
        files = Files(store)
        if files.read(proof) is None:
            return f"does not see the store {files}. Put it on a file system that all nodes share, or at s3:// or gs://"
        probe = layout.new_probe()
        files.write(probe, b"")
        files.delete(probe)
    except StoreError as error:
        return f"cannot use the store: {error}".rstrip(".")
    for path in paths:
        if not os.access(path, os.R_OK):
            return f"cannot read {path}. Mount or copy it to the same path on every node"
    return None
