"""Locates and downloads a model's weights: from a file, a folder, a URL, Hugging Face or another sweep's store."""

import json
import re
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tasks.core.cache import cache_folder
from tasks.core.downloads import download_once, filesystem_at, with_retries
from tasks.core.errors import InputError, MissingInput
from tasks.core.hashing import digest_of

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FILE_NAMES = (
    *("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *ADAPTER_FILES,
)
_FILE_ENDINGS = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar", ".json")
_CONVERT = "Only PyTorch's weights are read: convert the model, and save its state_dict()."
_OTHER_FORMATS = {
    (".h5", ".hdf5", ".keras"): f"Keras or HDF5 weights. {_CONVERT}",
    (".pb", ".tflite"): f"a TensorFlow model. {_CONVERT}",
    (".npz", ".msgpack"): f"NumPy or Flax arrays. {_CONVERT}",
    (".onnx",): f"an ONNX model. {_CONVERT}",
    (".distcp",): (
        "a distributed checkpoint, as FSDP saves it. Make one file of its folder with "
        "torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, file)."
    ),
    ("adapter_config.json",): (
        "a PEFT adapter, but not as save_pretrained writes one. Save it that way, or merge it into its base model "
        "with merge_and_unload() and save the result."
    ),
    ("MLmodel",): (
        "an MLflow model. Save its weights: torch.save(mlflow.pytorch.load_model(folder).state_dict(), file)."
    ),
}


def unsupported_format_message(where: object, *names: str) -> str | None:
    """Return an error message if any of the file names shows a format that cannot be loaded, such as Keras or ONNX."""
    for endings, cause in _OTHER_FORMATS.items():
        if any(name.endswith(endings) for name in names):
            return f"{where} holds {cause}"
    return None


def _refuse_other_schemes(text: str) -> None:
    """Refuse an MLflow URI or another unsupported address, which would otherwise be taken for a missing path."""
    if text.startswith(("models:/", "runs:/", "mlflow-artifacts:/")):
        raise InputError(
            f"{text} is an MLflow URI, and those are not read. Export the weights with "
            "torch.save(mlflow.pytorch.load_model(uri).state_dict(), path), and give that path. For a model that "
            "masksweep trained, write weights: {sweep: NAME}."
        )
    if scheme := re.match(r"[a-z][a-z0-9]+://", text):
        raise InputError(f"weights are not read from {scheme[0]} addresses. Give a copy on disk, or an https URL.")


def shard_names(path: Path) -> list[str]:
    """Return the file names that a sharded checkpoint's index file lists, or an empty list for any other `path`."""
    if not path.name.endswith(".index.json"):
        return []
    try:
        return sorted({Path(name).name for name in json.loads(path.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not an index with a weight_map. Fetch it again.") from error


def _why_offline() -> str | None:
    """Return a message with a remedy if Hugging Face downloads are switched off by the environment, else None."""
    from huggingface_hub import constants

    remedy = "Unset it, or give weights: a file on disk."
    return f"HF_HUB_OFFLINE (or TRANSFORMERS_OFFLINE) is set. {remedy}" if constants.HF_HUB_OFFLINE else None


def _is_absent(error: BaseException) -> bool:
    """Return whether a download failed because the repository has no such file. A mirror says so with a bare 404."""
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):
        return isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404
    return isinstance(error, EntryNotFoundError)


def _why_failed(error: Exception) -> str:
    """Explain a failed Hugging Face download, with a remedy."""
    from huggingface_hub import errors, get_token

    log_in = "you are not logged in: run hf auth login, or set HF_TOKEN on every node"
    if isinstance(error, errors.GatedRepoError):
        accept = "it is gated. Accept its terms on its page"
        return f"{accept}." if get_token() else f"{accept}; and {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such repository, or it is private and {'not yours' if get_token() else log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision. Check what follows the @."
    return _why_offline() or f"{type(error).__name__}. Check the name and the network, or give weights: a file on disk."


@dataclass(frozen=True)
class Origin:
    """The place that a model's weights come from: a local path, a URL, a Hugging Face repository or a results store.

    Origins are saved in each sweep's sweep.json, so the field names must not change.
    """

    kind: Literal["path", "url", "hub", "store"]
    location: str
    """The path, the URL, the repository as owner/name[@revision], or the store's address."""
    file: str | None = None
    """The weights file inside a repository or store. None to try the usual names."""
    digest: str | None = None
    """The weights' hash, once known. A download is then found in the cache even if its URL's signature has changed."""
    revision: str | None = None
    """The commit of a repository that a sweep was planned with."""
    use_ema: bool = True
    """Whether a checkpoint's EMA (moving average) weights are taken, if it has any."""
    any_ema_key: bool = False
    """Whether the EMA weights to take lie under an unusual key. Planning finds that out."""
    adapter: "Origin | None" = field(default=None, repr=False)
    """A LoRA adapter to merge into these weights."""

    @classmethod
    def parse(cls, text: str, base: Path) -> "Origin":
        """Interpret a sweep file's `weights` text as a URL, a Hugging Face repository or a path relative to `base`.

        `owner/name` is a repository unless it could be a local path; `hf:owner/name/file` always is one.
        """
        if re.match(r"https?://", text):
            return cls("url", text)
        if match := re.fullmatch(r"hf(?:[-_]hub)?:(?://)?([^/]+/[^/]+)(?:/(.+))?", text):
            return cls("hub", match[1], match[2])
        _refuse_other_schemes(text)
        path = base / Path(text).expanduser()
        looks_like_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", text)
        if looks_like_repository and not text.endswith(_FILE_ENDINGS) and not path.parent.is_dir():
            return cls("hub", text)
        return cls("path", str(path.absolute()))

    def __str__(self) -> str:
        """Return the location for messages, without any password or signature that a URL carries."""
        if self.adapter:
            return f"{replace(self, adapter=None)} with the adapter {self.adapter}"
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", self.location) if self.kind in ("url", "store") else self.location

    def weights_file(self, download: bool) -> Path:
        """Return the local path of the weights file, or of a sharded checkpoint's index.

        Raises `MissingInput` if the file does not exist, or has to be fetched and `download` is false.
        """
        if self.kind == "url":
            return self._from_url(download)
        if self.kind == "store":
            return self._from_store(download)
        if self.kind == "path" and not Path(self.location).is_dir():
            if not Path(self.location).exists():
                raise MissingInput(f"the weights {self.location} do not exist. Paths are relative to the sweep file.")
            return Path(self.location)
        return self._from_folder(download)

    def _from_folder(self, download: bool) -> Path:
        """Find the weights file in a folder or repository. Every usual name is tried locally before any download."""
        names = [self.file] if self.file else _FILE_NAMES
        attempts = (False, True) if download else (False,)
        for may_fetch in attempts:
            for name in names:
                found = self._find_file(name, may_fetch)
                if found and self._has_shards(found, may_fetch):
                    return found
        if self.kind == "hub" and not download:
            raise self._not_downloaded()
        files = [file.name for file in Path(self.location).iterdir()] if self.kind == "path" else []
        has_pytorch_file = any(name.endswith((".pth", ".pt", ".ckpt")) for name in files)
        wrong_format = unsupported_format_message(self.location, *files)
        if wrong_format and not has_pytorch_file:
            raise InputError(wrong_format)
        raise InputError(f"{self.location} has no {' or '.join(names[:2])}. Name the weights file itself.")

    def _has_shards(self, path: Path, download: bool) -> bool:
        """Return whether all of a sharded checkpoint's files are available from a Hugging Face repository.

        A local folder always passes, since a missing shard is reported by name when it is read.
        """
        same_commit = self.pinned(path, None)
        return self.kind == "path" or all(same_commit._find_file(name, download) for name in shard_names(path))

    def pinned(self, path: Path, digest: str | None) -> "Origin":
        """Return an origin that keeps giving the weights file now at `path`, even if a newer one is published later.

        A Hugging Face repository is fixed to that file's commit. For a URL, the origin is unchanged, but a link to the
        download is put in the cache under the file's `digest`. A local path is returned as it is.
        """
        if self.kind == "hub":
            commit = re.search(r"/snapshots/([0-9a-f]{40})/", path.as_posix())
            return replace(self, revision=commit[1] if commit else None)
        if self.kind == "url":
            with suppress(OSError):
                (cache_folder() / "weights" / str(digest)).symlink_to(path.parent.name)
        return self

    def _not_downloaded(self) -> MissingInput:
        if offline := _why_offline():
            return MissingInput(f"{self} is not in the cache, and {offline}")
        return MissingInput(f"not downloaded yet; run will fetch {self} from Hugging Face.", fetchable=True)

    def config(self, name: str, download: bool) -> dict[str, Any]:
        """Read the JSON file of this name beside the weights in a folder or repository. Return {} if there is none."""
        if self.kind == "path" and Path(self.location).name in _FILE_NAMES:
            return Origin("path", str(Path(self.location).parent)).config(name, download)
        if self.kind == "url" or self.file not in (None, *_FILE_NAMES):
            return {}
        found = self._find_file(name, download=False) or self._find_file(name, download)
        if not found:
            if self.kind == "hub" and not download and self._in_hub_cache(name) is None:  # not known to be absent
                raise self._not_downloaded()
            return {}
        try:
            return dict(json.loads(found.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{found} is not a JSON object: {error}. Fetch it again.") from error

    def files(self, names: Sequence[str], download: bool, one_of: Sequence[str]) -> dict[str, Path]:
        """Return the local path of each of these files that the folder or repository has.

        Raises `MissingInput` if none of `one_of` has been downloaded from a repository, and `download` is false.
        """
        found = {name: path for name in names if (path := self._find_file(name, download=False))}
        if self.kind == "path" or found.keys() & set(one_of):
            return found
        if not download:
            raise self._not_downloaded()
        return {name: path for name in names if (path := self._find_file(name, download=True))}

    def without_secrets(self) -> "Origin":
        """Return the origin without any password or signature in its URL, so that it can be stored."""
        return replace(self, location=str(replace(self, adapter=None)))

    def _in_hub_cache(self, name: str) -> Any:
        """Look a file up in the Hugging Face cache: its path, a marker that the file does not exist, or None."""
        import huggingface_hub

        repository, _, revision = self.location.partition("@")
        return huggingface_hub.try_to_load_from_cache(repository, name, revision=self.revision or revision or None)

    def _find_file(self, name: str, download: bool) -> Path | None:
        """Return the local path of a file in the folder or repository, or None if the file is not available."""
        if self.kind == "path":
            path = Path(self.location, name)
            return path if path.is_file() else None
        import huggingface_hub

        repository, _, revision = self.location.partition("@")
        try:
            if not download:
                cached = self._in_hub_cache(name)
                return Path(cached) if isinstance(cached, str) else None
            revision = self.revision or revision
            fetch = partial(huggingface_hub.hf_hub_download, repository, name, revision=revision or None)
            return Path(with_retries(fetch, may_pass=lambda error: not _why_offline() and not _is_absent(error)))
        except Exception as error:
            if _is_absent(error):
                return None
            raise InputError(f"could not download {name} of {self} from Hugging Face: {_why_failed(error)}") from error

    def _from_url(self, download: bool) -> Path:
        if self.digest:
            cached = cache_folder() / "weights" / self.digest / "weights"
            if cached.is_file():
                return cached
        folder = cache_folder() / "weights" / digest_of(self.location)
        if not folder.exists() and not download:
            raise MissingInput(f"not downloaded yet; run will fetch {self}.", fetchable=True)
        fetch = urllib.request.urlretrieve  # raises if the body is shorter than announced
        return download_once(folder, lambda into: fetch(self.location, into / "weights"), str(self)) / "weights"

    def _from_store(self, download: bool) -> Path:
        from pyarrow import fs

        def fetch(into: Path) -> None:
            files, root = filesystem_at(self.location)
            fs.copy_files(f"{root.rstrip('/')}/{self.file}", str(into / "weights"), source_filesystem=files)

        folder = cache_folder() / "weights" / str(self.digest)
        if not folder.exists() and not download:
            raise MissingInput(f"not downloaded yet; run will fetch its weights from {self}.", fetchable=True)
        return download_once(folder, fetch, str(self)) / "weights"
