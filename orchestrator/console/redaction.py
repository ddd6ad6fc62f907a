"""Keeps the credentials in a URI out of messages, logs, manifests and MLflow."""

import re

_USER = re.compile(r"(?<=://)(?:[^\s/:@]+:(?!\d+[/?])\S*|[^\s/]*)@")
_QUERY = re.compile(r"(?i)([?&][\w-]*(?:token|secret|password|signature|key|credential|sig)[\w-]*=)[^&\s'\"]*")


def redact(text: object) -> str:
    """Return the text without the user names, passwords and secret query values of any URIs in it."""
    return _QUERY.sub(r"\1***", _USER.sub("", str(text)))
