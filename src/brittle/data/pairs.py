"""Verification data: images paired with references, given as such or formed from identities."""

import os
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from brittle.core.errors import InputError
from brittle.core.spec import ModelSpec
from brittle.data.arrays import ArraySource
from brittle.data.image_set import ImageSet
from brittle.data.items import Array
from brittle.data.load import to_data_source
from brittle.data.npy import open_npz, select_array_keys
from brittle.data.pixels import to_numpy
from brittle.data.sampling import select_strided, select_subset
from brittle.data.source import DataSource

# The images whose pairs calibrate a threshold: about 130,000 pairs.
MAX_CALIBRATION_IMAGE_COUNT = 512


class ImagePairs(NamedTuple):
    """Rows of `images` with rows of `references`, which are the same set for data by identity."""

    images: ImageSet
    references: ImageSet
    # Of shape (pairs, 2). No row of `images` occurs twice.
    audited: np.ndarray
    is_same: np.ndarray
    # Impostor pairs that are not audited, of shape (pairs, 2).
    held_out: np.ndarray


def is_pair_data(data: Any) -> bool:
    """Whether `data` is `(images, references, is_same)`, or a .npz file with such arrays."""
    if isinstance(data, str | os.PathLike):
        path = Path(os.path.expanduser(data))  # noqa: PTH111
        is_npz = path.suffix.lower() == ".npz" and os.path.isfile(path)  # noqa: PTH113
        return is_npz and {"references", "is_same"} <= set(open_npz(path))
    if not (isinstance(data, tuple) and len(data) == 3):
        return False
    flags = data[2]
    if isinstance(flags, Array):
        return flags.ndim == 1 and (isinstance(data[1], list | tuple) or getattr(data[1], "ndim", 0) > 2)
    return isinstance(flags, list | tuple) and all(
        isinstance(flag, int | np.integer | np.bool_) for flag in flags
    )


def load_pairs(data: Any, spec: ModelSpec, limit: int | None, seed: int, holds_out: bool) -> ImagePairs:
    """With `holds_out`, given pairs lose every second impostor pair to the calibration."""
    if not is_pair_data(data):
        return _pair_by_identity(to_data_source(data).load_images(spec), limit, seed)
    image_source, reference_source, flags = _open_given_pairs(data)
    images, references = image_source.load_images(spec), reference_source.load_images(spec)
    if not len(images) == len(references) == len(flags):
        raise InputError(
            f"`data` has {len(images):,} images, {len(references):,} references and {len(flags):,} values of "
            "is_same: provide one of each per pair."
        )
    if references.shape != images.shape:
        raise InputError(
            f"The images have shape {images.shape} and the references {references.shape}: make them equal."
        )
    if flags.ndim != 1 or not np.isin(flags, (0, 1)).all():
        raise InputError("is_same must hold one True or False per pair: correct it.")
    held_out = np.flatnonzero(flags == 0)[1::2] if holds_out else np.zeros(0, int)
    rows = np.setdiff1d(np.arange(len(flags)), held_out)
    rows = rows[select_subset(len(rows), flags[rows].astype(int), limit, seed)]
    return ImagePairs(
        images, references, np.column_stack([rows, rows]), flags[rows] == 1, np.column_stack([held_out] * 2)
    )


def _open_given_pairs(data: Any) -> tuple[DataSource, DataSource, np.ndarray]:
    if isinstance(data, tuple):
        return to_data_source(data[0]), to_data_source(data[1]), to_numpy(data[2], "is_same")
    path = Path(data).expanduser()
    arrays = open_npz(path)
    references, flags = arrays.pop("references"), arrays.pop("is_same").read_all()
    image_key, _ = select_array_keys({key: array.shape for key, array in arrays.items()}, path.name)
    return (
        ArraySource(path.name, arrays[image_key].get_reader(), None),
        ArraySource(references.name, references.get_reader(), None),
        flags,
    )


def enrol_identities(
    data: Any, spec: ModelSpec, limit: int | None, seed: int
) -> tuple[ImagePairs, list[str], np.ndarray]:
    """Pair each identity's first image with its others. Also return the names, and those first rows."""
    images = to_data_source(data).load_images(spec)
    names, identities = _read_identities(images)
    enrolled_rows = np.unique(identities, return_index=True)[1]
    rows = np.setdiff1d(np.arange(len(images)), enrolled_rows)
    if not len(rows):
        raise InputError(f"{images.name} has one image per identity, which is its reference: add others.")
    held_out = _sample_impostor_pairs(identities, rows, seed)
    rows = rows[select_subset(len(rows), identities[rows], limit, seed)]
    audited = np.column_stack([rows, enrolled_rows[identities[rows]]])
    return ImagePairs(images, images, audited, np.ones(len(rows), bool), held_out), names, enrolled_rows


def _read_identities(images: ImageSet) -> tuple[list[str], np.ndarray]:
    """Return the sorted names of the identities, and each image's index into them."""
    values = images.get_label_values()
    # Names that differ only in their spaces or in the encoding of accents look the same, and are one person.
    keys = [
        " ".join(normalize("NFKC", each).split()) if isinstance(each, str) else each for each in values or [0]
    ]
    names, identities = np.unique(keys, return_inverse=True)
    if not identities.any():
        raise InputError(
            f"{images.name} has {'one identity' if values else 'no identities'}: pass one directory or label "
            "per identity, or (images, references, is_same)."
        )
    return list(map(str, names)), identities


def _sample_impostor_pairs(identities: np.ndarray, rows: np.ndarray, seed: int) -> np.ndarray:
    """Return every pair of different identities among a sample of `rows`."""
    sample = rows[select_strided(len(rows), min(len(rows), MAX_CALIBRATION_IMAGE_COUNT), seed)]
    pairs = sample[np.column_stack(np.triu_indices(len(sample), 1))]
    return pairs[identities[pairs[:, 0]] != identities[pairs[:, 1]]]


def _pair_by_identity(images: ImageSet, limit: int | None, seed: int) -> ImagePairs:
    """Pair each identity's images alternately with its next image and with one of another identity."""
    identities = _read_identities(images)[1]
    generator, references = np.random.default_rng(seed), np.arange(len(images))
    for identity in range(identities.max() + 1):
        own, others = np.flatnonzero(identities == identity), np.flatnonzero(identities != identity)
        references[own] = generator.choice(others, len(own))
        if len(own) > 1:
            references[own[::2]] = np.roll(own, -1)[::2]
    is_same = identities == identities[references]
    # A random sample, since the first images would cover few identities.
    rows = np.sort(generator.permutation(len(images))[:limit])
    held_out = _sample_impostor_pairs(identities, np.arange(len(images)), seed)
    is_audited = (references[held_out] == held_out[:, ::-1]).any(1)
    audited = np.column_stack([rows, references[rows]])
    return ImagePairs(images, images, audited, is_same[rows], held_out[~is_audited])
