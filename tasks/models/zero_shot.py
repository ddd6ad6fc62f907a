"""Makes the head of a zero-shot classifier, by running a CLIP's or SigLIP's text tower on the class names."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
import torch.nn.functional as F
from filelock import FileLock

from tasks.core.activity import mark_activity
from tasks.core.atomic_files import replacing
from tasks.core.cache import cache_folder
from tasks.core.errors import InputError, one_line, some
from tasks.core.hashing import digest_of
from tasks.data.classes import synset_words
from tasks.models.checkpoints import State
from tasks.models.transformers_library import INSTALL, config_object, plain_settings, quietly, with_weights
from tasks.models.weights import Origin

TEXTS_AT_ONCE = 64
_VOCABULARIES = ("spiece.model", "tokenizer.model", "vocab.json", "tokenizer.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "merges.txt", *_VOCABULARIES)
"""In the order of download. Vocabularies come last, so that a download which was cut short is not taken for whole."""
_MODEL_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel"}


def load_tokenizer(source: Origin, download: bool) -> Any:
    """Load the tokenizer in a model's folder or repository, or raise `InputError` if it is absent or unusable."""
    files = source.files(_TOKENIZER_FILES, download, one_of=_VOCABULARIES)
    if not files.keys() & set(_VOCABULARIES):
        raise InputError(f"{source} has no tokenizer. Save the model's processor there, with save_pretrained.")
    config = config_object(source.config("config.json", download))
    try:
        with quietly() as transformers:
            folder = next(iter(files.values())).parent
            return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except ImportError as error:
        raise InputError(f"the tokenizer of {source} needs a package: {one_line(error)} Or run {INSTALL}.") from error
    except Exception as error:
        raise InputError(f"the tokenizer of {source} cannot be loaded: {one_line(error)}") from error


def class_words(classes: list[str]) -> tuple[str, ...]:
    """Return the words for each class, or raise `InputError` if the classes' names say nothing."""
    words = synset_words(classes)
    names = tuple(words.get(name, name).replace("_", " ") for name in classes)
    if all(re.fullmatch(r"[\W\d]*|n\d{8}", name) for name in names):
        raise InputError(
            f"zero_shot describes each class by its name, and these classes are only numbers ({some(classes, 4)}). "
            "Name the class folders, or the labels, in words."
        )
    return names


@dataclass(frozen=True)
class ZeroShot:
    """The recipe for a zero-shot head. Saved configs hold it, so the field names must not change."""

    prompts: tuple[str, ...]
    """Sentences in which {} stands for a class's name."""
    source: Origin
    """The folder or repository with the model's config.json and tokenizer."""
    names: tuple[str, ...] = ()
    """The words for each class, once the data set is known."""
    text_digest: str = ""
    """The digest of all that decides the head besides the weights: the model's settings and the prompts' tokens."""

    def for_classes(self, classes: list[str]) -> Self:
        """Return the recipe for a data set's classes, or raise `InputError` if their names say nothing."""
        named = replace(self, names=class_words(classes))
        return replace(named, text_digest=named._text_inputs(download=False)[2])

    def identity(self) -> dict[str, Any]:
        """Return the values that enter the id of a stored result."""
        return {"prompts": list(self.prompts), "names": digest_of(self.names), "text": self.text_digest}

    def _text_inputs(self, download: bool) -> tuple[Any, list[Any], str]:
        """Return the model's configuration, the batches of tokens for every class and prompt, and their digest."""
        tokenizer = load_tokenizer(self.source, download)
        settings = plain_settings(self.source.config("config.json", download))
        config = config_object(settings)
        # SigLIP reads its embedding from the last position, and was trained with every text padded to the same length.
        padding = "max_length" if config.model_type == "siglip" else "longest"
        length = config.text_config.max_position_embeddings
        texts = [prompt.replace("{}", name) for name in self.names for prompt in self.prompts]
        encode = partial(tokenizer, padding=padding, truncation=True, max_length=length, return_tensors="pt")
        batches = [encode(texts[start : start + TEXTS_AT_ONCE]) for start in range(0, len(texts), TEXTS_AT_ONCE)]
        return config, batches, digest_of([settings, [batch["input_ids"].tolist() for batch in batches]])

    def head(self, checkpoint: State, digest: str) -> State:
        """Return the head's weights for the checkpoint with this digest. Each machine computes them only once."""
        path = Path(cache_folder(), "zero-shot", f"{digest_of([digest, self.identity()])}.safetensors")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                with replacing(path) as temporary:
                    temporary.write_bytes(safetensors.torch.save(self._computed(checkpoint)))
        return safetensors.torch.load(path.read_bytes())

    def _computed(self, checkpoint: State) -> State:
        """Run the text tower. A class's row is the model's scale times the direction of its prompts' mean embedding."""
        config, batches, digest = self._text_inputs(download=True)
        if digest != self.text_digest:
            raise InputError(
                f"the config or tokenizer of {self.source} has changed since planning. Run the sweep again."
            )
        with quietly() as transformers:
            model, report = with_weights(getattr(transformers, _MODEL_CLASSES[config.model_type]), config, checkpoint)
        if report["missing_keys"] or report["mismatched_keys"]:
            lacking = sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"])
            raise InputError(f"zero_shot needs the whole model with its text tower, which lacks {some(lacking, 4)}.")
        embeddings = []
        with torch.no_grad():
            for tokens in batches:
                mark_activity()
                embeddings.append(F.normalize(model.eval().get_text_features(**tokens).pooler_output, dim=-1))
            directions = F.normalize(torch.cat(embeddings).unflatten(0, (len(self.names), -1)).mean(dim=1), dim=-1)
            bias = getattr(model, "logit_bias", 0) + torch.zeros(len(self.names))
            return {"head.weight": model.logit_scale.exp() * directions, "head.bias": bias}
