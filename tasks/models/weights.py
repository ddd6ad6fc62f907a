"""Where weights come from: a file, a folder, a URL, a Hugging Face repository or a remote store."""

import json
import re
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tasks.core.cache import cache_folder, download_once
from tasks.core.errors import InputError, MissingInput
from tasks.core.hashing import digest_of

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_FILE_ENDINGS = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")


@dataclass(frozen=True)
class Origin:
    kind: Literal["path", "url", "hub", "store"]
    location: str
    file: str | None = None
    digest: str | None = None
    """Of a file in a remote store, whose copy in the cache goes by it."""

    @classmethod
    def parse(cls, text: str, base: Path) -> "Origin":
        """`owner/name` is a repository unless it is a path here; `hf:owner/name/file` always is."""
        if re.match(r"https?://", text):
            return cls("url", text)
        if match := re.fullmatch(r"hf(?:[-_]hub)?:(?://)?([^/]+/[^/]+)(?:/(.+))?", text):
            return cls("hub", match[1], match[2])
        path = base / Path(text).expanduser()
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not text.endswith(_FILE_ENDINGS) and not path.parent.is_dir():
            return cls("hub", text)
        return cls("path", str(path.absolute()))

    def __str__(self) -> str:
        """Without the credentials that a URL may carry."""
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", self.location) if self.kind in ("url", "store") else self.location

    def weights_file(self, download: bool) -> Path:
        if self.kind == "url":
            return self._from_url(download)
        if self.kind == "store":
            return self._from_store(download)
        if self.kind == "path" and not Path(self.location).is_dir():
            if not Path(self.location).exists():
                raise MissingInput(f"the weights {self.location} do not exist. Paths are relative to the sweep file.")
            return Path(self.location)
        names = [self.file] if self.file else _FILE_NAMES
        for fetch in (False, True) if download else (False,):
            for name in names:
                if found := self._member(name, fetch):
                    return found
        if self.kind == "hub" and not download:
            raise MissingInput(f"not downloaded yet; run will fetch {self.location} from Hugging Face.", fetchable=True)
        raise InputError(f"{self.location} has no {' or '.join(names)}. Name the weights file itself.")

    def config(self, name: str, download: bool) -> dict[str, Any]:
        """A JSON file that lies beside the weights in a folder or repository; empty if there is none."""
        if self.kind == "path" and Path(self.location).name in _FILE_NAMES:
            return Origin("path", str(Path(self.location).parent)).config(name, download)
        if self.kind == "url" or self.file not in (None, *_FILE_NAMES):
            return {}
        if not (found := self._member(name, False) or self._member(name, download)):
            if self.kind == "hub" and not download and self._cached(name) is None:  # not known to be absent
                raise MissingInput(f"not downloaded yet; run will fetch {self} from Hugging Face.", fetchable=True)
            return {}
        try:
            return dict(json.loads(found.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{found} is not a JSON object: {error}. Fetch it again.") from error

    def _cached(self, name: str) -> Any:
        import huggingface_hub

        repository, _, revision = self.location.partition("@")
        return huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None)

    def _member(self, name: str, download: bool) -> Path | None:
        if self.kind == "path":
            return path if (path := Path(self.location, name)).is_file() else None
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        repository, _, revision = self.location.partition("@")
        try:
            if not download:
                cached = self._cached(name)
                return Path(cached) if isinstance(cached, str) else None
            return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))
        except Exception as error:
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                return None
            raise InputError(
                f"could not download {name} of {repository} from Hugging Face ({type(error).__name__}). "
                "Check the name and the network, or give weights: a file on disk."
            ) from error

    def _from_url(self, download: bool) -> Path:
        folder = cache_folder() / "weights" / digest_of(self.location)
        if not folder.exists() and not download:
            raise MissingInput(f"not downloaded yet; run will fetch {self}.", fetchable=True)
        fetch = urllib.request.urlretrieve  # raises if the body is shorter than announced
        return download_once(folder, lambda into: fetch(self.location, into / "weights"), str(self)) / "weights"

    def _from_store(self, download: bool) -> Path:
        from pyarrow import fs

        def fetch(into: Path) -> None:
            files, root = fs.FileSystem.from_uri(self.location)
            fs.copy_files(f"{root.rstrip('/')}/{self.file}", str(into / "weights"), source_filesystem=files)

        folder = cache_folder() / "weights" / str(self.digest)
        if not folder.exists() and not download:
            raise MissingInput(f"not downloaded yet; run will fetch its weights from {self}.", fetchable=True)
        return download_once(folder, fetch, str(self)) / "weights"
