"""Multi-label data: multi-hot arrays, lists of tags, and tables with a column of tags or one per tag.

Each image's tags travel through a `DataSource` as one label, a JSON string, so that sampling, validation
and the fingerprint apply to them as they do to classes.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import TensorDataset

from brittle.core.errors import InputError
from brittle.core.spec import ModelSpec
from brittle.data.arrays import ArraySource
from brittle.data.columns import LabelColumns
from brittle.data.datasets import ItemSource
from brittle.data.encoded_source import ImageFileSource
from brittle.data.image_set import ImageSet
from brittle.data.items import Array, is_batch, split_images_and_labels
from brittle.data.labels import Labels, build_named_labels, fold_class_name, parse_class_index
from brittle.data.load import is_pair, to_data_source
from brittle.data.matching import get_spec_class_names, match_names
from brittle.data.npy import open_npz, select_array_keys
from brittle.data.pixels import to_numpy
from brittle.data.selection import Selection, split_choices
from brittle.data.source import DataSource
from brittle.data.table import TABLE_SUFFIXES, locate_table_files

_SEPARATORS = re.compile(r"[;|,\n]")
_FLAGS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_TAG_KEYS = ("tags", "tag", "classes", "categories", "attributes")
_INDEX_KEY = re.compile(
    r"^#?$|^unnamed|^is[ _]?(val|test|train)|(^|[ _])(id|idx|index|fold|split)$", re.IGNORECASE
)
_DATA_NAME = "the data"


class TaggedSource(NamedTuple):
    source: DataSource
    # For a table with one column per tag, their names in order.
    column_names: tuple[str, ...] | None = None
    # The fraction of images with several flags set, if the tags are flags and have been read.
    multi_hot_fraction: float = 0.0


class Tags(NamedTuple):
    # Of shape (images, annotated outputs).
    is_present: np.ndarray
    output_indices: list[int]
    # By output index, where the data names them.
    names: dict[int, str]


def load_tagged_source(data: Any) -> TaggedSource:
    """Accept what `to_data_source` does, with any number of labels per image."""
    if isinstance(data, str | os.PathLike):
        path, choices = split_choices(os.path.expanduser(data))  # noqa: PTH111
        selection = Selection(path or "", choices)
        if path and not selection.is_unlabelled and path.lower().endswith((".npz", *TABLE_SUFFIXES)):
            tagged = (_load_npz if path.lower().endswith(".npz") else _load_table)(Path(path), selection)
            selection.validate_choices_used()
            return tagged
    data = data.tensors if type(data) is TensorDataset else data
    if isinstance(data, Mapping) or is_pair(data):
        images, values = split_images_and_labels(data, _DATA_NAME)
        if values is not None:
            encoded = _encode_rows(values, _DATA_NAME)
            return TaggedSource(to_data_source((images, encoded)), None, _measure_multi_hot(encoded))
    source = to_data_source(data)
    if isinstance(source, ItemSource) and source is not data:
        collate = source.collate or (lambda element: element)
        source.collate = lambda element: _encode_element(collate(element), source.name)
    return TaggedSource(source)


def read_tags(tagged: TaggedSource, images: ImageSet, spec: ModelSpec, output_count: int) -> Tags | None:
    """Match the tags of `images`, which come from `tagged`, to the model's outputs. None if unlabelled."""
    if (values := images.get_label_values()) is None:
        return None
    known_names = {fold_class_name(name) for name in get_spec_class_names(spec, output_count) or ()}
    # Images outside a `limit` count too, since sorted order needs every name.
    tags, widths = _decode_labels({*values, *images.label_names}, known_names)
    if widths:
        return _match_flags([tags[value] for value in values], widths, tagged, spec, output_count)
    names = tuple(sorted({name for each in tags.values() for name in each}))
    outputs = _match_tag_names(Labels(np.arange(len(names)), names), spec, output_count, images.name)
    is_present = np.zeros((len(values), output_count), bool)
    for row, value in enumerate(values):
        is_present[row, [outputs[name] for name in tags[value]]] = True
    named = {output: name for name, output in outputs.items() if parse_class_index(name) is None}
    return Tags(is_present, list(range(output_count)), named)


def list_tag_names(tagged: TaggedSource, images: ImageSet) -> list[str]:
    """Return one name per output of a new network for these tags. Empty if unlabelled."""
    if (values := images.get_label_values()) is None:
        return []
    tags, widths = _decode_labels({*values, *images.label_names}, set())
    if widths:
        return list(tagged.column_names or map(str, range(max(widths))))
    names = sorted({name for each in tags.values() for name in each})
    if names and all(name.isdecimal() for name in names):
        return list(map(str, range(1 + max(map(int, names)))))
    return names


def _decode_labels(values: set[Any], known_names: set[str]) -> tuple[dict[Any, Any], set[int]]:
    """Return each of `values` as flags or as a list of tags, and the widths of any flags."""
    decoded = {value: _decode_label(value) for value in values}
    if widths := {len(each) for each in decoded.values() if isinstance(each, np.ndarray)}:
        return decoded, widths
    has_separators = any(isinstance(each, str) and _SEPARATORS.search(each) for each in decoded.values())
    return {value: _split_tags(each, has_separators, known_names) for value, each in decoded.items()}, set()


def _match_flags(
    rows: list[Any], widths: set[int], tagged: TaggedSource, spec: ModelSpec, output_count: int
) -> Tags:
    names, source_name = tagged.column_names, tagged.source.name
    if names:
        labels = Labels(np.arange(len(names)), names, has_explicit_order=True)
        outputs = _match_tag_names(labels, spec, output_count, source_name)
        if len(set(outputs.values())) < len(names):
            raise InputError(f"Two columns of {source_name} name the same label: remove one.")
        order = np.argsort([outputs[name] for name in names])
        named = {output: name for name, output in outputs.items()}
        return Tags(np.stack(rows)[:, order], sorted(named), named)
    if widths != {output_count}:
        raise InputError(
            f"The labels of {source_name} have {' or '.join(map(str, sorted(widths)))} columns, but the "
            f"model has {output_count} outputs: provide one 0 or 1 per output."
        )
    return Tags(np.stack(rows), list(range(output_count)), {})


def _match_tag_names(labels: Labels, spec: ModelSpec, output_count: int, source_name: str) -> dict[str, int]:
    names = labels.names or ()
    outputs = {
        names[code]: index for code, index in match_names(labels, spec, output_count, source_name).items()
    }
    if invalid := [name for name, index in outputs.items() if not 0 <= index < output_count]:
        raise InputError(
            f"{source_name} has the tag {invalid[0]}, but the model's outputs are 0 to {output_count - 1}: "
            "renumber the tags, or check that the model matches the data."
        )
    return outputs


def _encode_rows(values: Any, name: str) -> list[str]:
    """Encode a multi-hot matrix, or one list or string of tags per image."""
    rows = to_numpy(values, f"The labels of {name}").tolist() if isinstance(values, Array) else values
    rows = [row.tolist() if isinstance(row, Array) else row for row in rows]
    rows = [sorted(row, key=str) if isinstance(row, set | frozenset) else row for row in rows]
    lists = [row for row in rows if isinstance(row, list | tuple)]
    is_matrix = len(lists) == len(rows) and len({len(row) for row in lists}) == 1 and len(lists[0]) > 1
    if is_matrix and not any(isinstance(value, str) for row in lists for value in row):
        matrix = np.array(lists, float)
        if np.isin(matrix, (0, 1)).all() or np.isin(matrix, (-1, 1)).all():
            return [_encode_flags(row == 1) for row in matrix]
        if isinstance(values, Array):
            invalid = matrix[~np.isin(matrix, (0, 1))][0]
            raise InputError(f"The labels of {name} contain {invalid:g}: provide one 0 or 1 per output.")
    return [
        json.dumps({"tags": list(map(str, row)) if isinstance(row, list | tuple) else str(row)})
        for row in rows
    ]


def _encode_flags(flags: Sequence[bool] | np.ndarray) -> str:
    return json.dumps({"flags": "".join("1" if flag else "0" for flag in flags)})


def _encode_element(element: Any, name: str) -> tuple[Any, Any]:
    image, label = split_images_and_labels(element, name)
    if label is None:
        return image, None
    if is_batch(element, name):
        return image, _encode_rows(label, name)
    return image, _encode_rows(label[None] if isinstance(label, Array) else [label], name)[0]


def _decode_label(value: int | str) -> np.ndarray | list[str] | str:
    """Return flags, a list of tags, or text that lists them. A class of an ordinary source is one tag."""
    if not str(value).startswith(('{"flags"', '{"tags"')):
        return [str(value)]
    content = json.loads(str(value))
    return np.array(list(content["flags"])) == "1" if "flags" in content else content["tags"]


def _measure_multi_hot(encoded: list[str]) -> float:
    return sum(text.startswith('{"flags"') and text.count("1") > 1 for text in encoded) / max(1, len(encoded))


def _split_tags(content: Any, has_separators: bool, known_names: set[str]) -> list[str]:
    """Spaces separate tags only in data that uses no other separator, and not inside a class's name."""
    if isinstance(content, str):
        text = content.strip("[](){} ")
        parts = _SEPARATORS.split(text)
        content = parts if has_separators or fold_class_name(text) in known_names else text.split()
    tags = [tag.strip().strip("'\"").strip() for tag in content]
    return [tag if (index := parse_class_index(tag)) is None else str(index) for tag in tags if tag]


def _load_npz(path: Path, selection: Selection) -> TaggedSource:
    arrays = open_npz(path)
    image_key, label_key = select_array_keys({key: array.shape for key, array in arrays.items()}, path.name)
    encoded = [] if label_key is None else _encode_rows(arrays[label_key].read_all(), path.name)
    labels = build_named_labels(encoded) if encoded else None
    source = ArraySource(path.name, arrays[image_key].get_reader(), labels)
    return TaggedSource(source, None, _measure_multi_hot(encoded))


def _load_table(path: Path, selection: Selection) -> TaggedSource:
    table, rows, files, root, name = locate_table_files(path, selection)
    columns, column_names = table.columns, None
    keys, are_flags = _list_tag_keys(columns, selection)
    if are_flags:
        column_names, encoded = tuple(keys), _read_flag_columns(columns, keys, rows, selection)
        if len(set(files)) < len(files):
            duplicate = next(row for index, row in enumerate(rows) if files[index] in files[:index])
            raise InputError(f"{columns.describe_row(duplicate)} of {path} repeats an image: remove it.")
    elif keys:
        # An image may have one row per tag.
        cells: dict[str, list[Any]] = {}
        for file, row in zip(files, rows, strict=True):
            value = columns.values[keys[0]][row]
            cells.setdefault(file, []).append("" if value is None else value)
        has_repeats = len(cells) < len(files)
        merged = [";".join(map(str, each)) if has_repeats else each[0] for each in cells.values()]
        files, encoded = list(cells), _encode_rows(merged, path.name)
    else:
        return TaggedSource(to_data_source(selection.specifier))
    source = ImageFileSource(name, root, files, build_named_labels(encoded), selection)
    return TaggedSource(source, column_names, _measure_multi_hot(encoded))


def _list_tag_keys(columns: LabelColumns, selection: Selection) -> tuple[list[str], bool]:
    """Return the one column that lists tags or the columns that each flag one, and whether they are flags."""
    if key := selection.find_choice(columns.values):
        return [key], False
    if listing_keys := [key for key in columns.values if key.strip().lower() in _TAG_KEYS]:
        return listing_keys[:1], False
    # By their values too, since a label may be called "text" or "target".
    flag_keys = [
        key
        for key, values in columns.values.items()
        if not _INDEX_KEY.search(key) and all(_parse_flag(value) in (-1, 0, 1) for value in values)
    ]
    keys, standard_keys = columns.list_candidate_keys(), columns.list_standard_keys()
    if standard_keys and (len(flag_keys) < 2 or standard_keys[0] not in flag_keys):
        return keys, len(keys) > 1
    keys = [key for key in columns.values if key in keys or key in flag_keys]
    return keys, len(keys) > 1 or bool(flag_keys)


def _parse_flag(value: Any) -> int | None:
    text = str(value).strip().lower()
    return _FLAGS.get(text, parse_class_index(text))


def _read_flag_columns(
    columns: LabelColumns, keys: list[str], rows: list[int], selection: Selection
) -> list[str]:
    texts = [[str(columns.values[key][row]).strip().lower() for key in keys] for row in rows]
    flags = [list(map(_parse_flag, row)) for row in texts]
    if not all(any(row[column] in (-1, 0, 1) for row in flags) for column in range(len(keys))):
        cause = f"Cannot identify which column of {columns.source_name} contains the tags"
        raise selection.make_choice_error(keys, cause)
    # CelebA marks absence by -1. Beside 0, it would mean an uncertain label.
    absent = 0 if any(0 in row for row in flags) else -1
    for row, row_texts, row_flags in zip(rows, texts, flags, strict=True):
        for key, text, flag in zip(keys, row_texts, row_flags, strict=True):
            if flag not in (absent, 1):
                raise InputError(
                    f"{columns.describe_row(row)} of {columns.source_name} has {text!r:.40} in the column "
                    f"{key!r}: write 0 or 1."
                )
    return [_encode_flags([flag == 1 for flag in row]) for row in flags]
