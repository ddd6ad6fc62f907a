"""Checks on the other files among a data set's images: unsupported image formats, segmentation masks and clutter."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from tasks.core.errors import InputError, some

_UNREAD_FORMATS = {
    "HEIC": ".heic .heif .hif",
    "DICOM": ".dcm .dicom .ima",
    "camera RAW": ".raw .dng .cr2 .cr3 .crw .nef .nrw .arw .orf .rw2 .raf .pef .srw",
    "JPEG 2000": ".jp2 .j2k .j2c .jpx .jpf",
    "JPEG XL": ".jxl",
    "NIfTI": ".nii .nii.gz",
    "scientific images": ".mha .mhd .nrrd .svs .ndpi .czi .nd2 .lif .fits .exr .hdr .pfm",
    "other images": ".svg .psd .xcf .tga .pcx .dds .qoi .jxr .pbm .pnm .jpe .jif .mpo .apng .dib",
}
_FORMAT_OF = {ending: name for name, endings in _UNREAD_FORMATS.items() for ending in endings.split()}
_TEXT_ENDINGS = (".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv", ".md", ".yaml", ".yml", ".cls")
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|P[56]\s+[\d#]"
    rb"|....ftyp(hei|mif1|avif)|....(jP  |JXL )|.{128}DICM",
    re.DOTALL,
)
_CLUTTER = re.compile(r"(readme|license|licence)(\.\w+)?|thumbs\.db|desktop\.ini", re.IGNORECASE)
_MASK_WORDS = "masks?|segs?|segmentations?|gt|groundtruth|annotations?"
_MASK_NAME = re.compile(rf"(.+)[-_. ](?:{_MASK_WORDS})(?:[-_]?\d+)?", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"(.+)/(?:{_MASK_WORDS})/([^/]+)", re.IGNORECASE)
_IMAGE_FOLDERS = ("", "images/", "Images/", "image/", "imgs/")  # where an image may lie, beside its folder of masks
NO_ENDING = "without an ending"


def ending_of(name: str) -> str:
    """Return a file's ending in lower case, with its dot. A number, as at the end of a DICOM name, is not an ending."""
    found = re.search(r"\.nii\.gz$|\.(?!\d+$)[^./]+$", name.lower())
    return found[0] if found else NO_ENDING


def is_unsupported_image_name(name: str) -> bool:
    """Return whether a file name ends like an image format that masksweep cannot read, such as HEIC or DICOM."""
    return ending_of(name) in _FORMAT_OF


def _looks_like_an_image(path: Path) -> bool:
    """Return whether a file seems to be an image, judging by its ending or else by its first bytes."""
    if is_unsupported_image_name(path.name):
        return True
    if not path.name.lower().endswith(_TEXT_ENDINGS) and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return bool(_IMAGE_START.match(file.read(132)))
    return False


def _counts_by_ending(names: Collection[str]) -> str:
    """Summarise file names by their endings, as in "9 .heic (HEIC), 2 .txt"."""
    counted = []
    for ending, count in Counter(map(ending_of, sorted(names))).most_common():
        counted.append(f"{count:,} {ending} ({_FORMAT_OF[ending]})" if ending in _FORMAT_OF else f"{count:,} {ending}")
    return some(counted, 6)


def unread_images_error(place: Path, names: Collection[str]) -> InputError:
    """Build the error for files in a folder or shard that look like images but have no ending that masksweep reads."""
    example = min(names)
    pattern = example.rpartition("/")[2] if ending_of(example) == NO_ENDING else f"*{ending_of(example)}"
    return InputError(
        f"{place} holds files that look like images but are not read: {_counts_by_ending(names)}, such as {example}. "
        f"Convert them to PNG or JPEG, with that ending, or leave them out with exclude: '{pattern}' on the dataset."
    )


def count_unread_files(folder: Path, names: Sequence[str]) -> str:
    """Summarise for the user the files under `folder` that are not read, as counts by file ending.

    Raises `InputError` if any of them looks like an image.
    """
    names = [name for name in names if not _is_clutter(name)]
    images = [name for name in names if _looks_like_an_image(folder / name)]
    if images:
        raise unread_images_error(folder, images)
    return _counts_by_ending(names)


def count_beside_shards(names: Sequence[str]) -> str:
    """Summarise the files that lie beside a data set's shards as counts by file ending, for a message to the user.

    Text files, such as the data set's metadata, are not counted.
    """
    return _counts_by_ending(
        [name for name in names if not name.lower().endswith(_TEXT_ENDINGS) and not _is_clutter(name)]
    )


def _is_clutter(name: str) -> bool:
    return bool(_CLUTTER.fullmatch(name.rpartition("/")[2]))


def refuse_masks(folder: Path, keys: Sequence[str]) -> None:
    """Raise `InputError` if some of the images in class folders are segmentation masks of the others.

    The mask of NAME.jpg is recognised as NAME_mask.png beside it, or as masks/NAME.png near it.
    """
    stems = {key.rpartition(".")[0]: key for key in keys}
    masks = []
    patterns = []  # for each mask, an `exclude` pattern that would leave it out
    for stem, key in stems.items():
        by_name = _MASK_NAME.fullmatch(stem)
        by_folder = _MASK_FOLDER.fullmatch(stem)
        if by_name and by_name[1] in stems:
            masks.append(key)
            patterns.append(f"*{key[len(by_name[1]) :]}")
        elif by_folder and any(f"{by_folder[1]}/{inner}{by_folder[2]}" in stems for inner in _IMAGE_FOLDERS):
            masks.append(key)
            patterns.append(key.split("/")[-2])
    if masks:
        raise InputError(
            f"{len(masks):,} files in {folder} look like masks of the images beside them ({some(masks, 2)}), and would "
            f"be classified as images. Leave them out with exclude: '{min(patterns, key=len)}' on the dataset or, if "
            "they are images in their own right, rename them."
        )
