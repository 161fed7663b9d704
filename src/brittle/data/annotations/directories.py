"""Directories of images with one annotation file each: YOLO text labels, or masks."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from brittle.core.errors import InputError
from brittle.core.extras import require_package
from brittle.data.annotations.source import AnnotatedSource, Objects, build_file_source, read_image_size
from brittle.data.image_files import SUFFIXES, open_image
from brittle.data.listing import list_entries, list_files
from brittle.data.table import read_text

# In lower case.
IMAGE_DIRECTORIES = ("images", "image", "imgs", "img", "jpegimages")
MASK_DIRECTORIES = ("masks", "mask", "segmentationclass", "annotations", "labels", "ann")
EVALUATION_SPLITS = ("val", "valid", "validation", "test")
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif")
YAML_SUFFIXES = (".yaml", ".yml")
# Rounding can put a coordinate slightly outside [0, 1].
MAX_YOLO_COORDINATE = 1.05


def load_mask_directory(path: Path) -> AnnotatedSource:
    root, files = _list_images(path)
    if not (mask_root := _find_sibling_directory(root, MASK_DIRECTORIES)):
        raise InputError(f"{path} has no masks: put the images in images/ and their PNG masks in masks/.")
    masks = {
        _get_key(file).removesuffix("_mask"): mask_root / file
        for file in list_files(mask_root)
        if file.lower().endswith(MASK_SUFFIXES)
    }
    missing = [file for file in files if _get_key(file) not in masks]
    # PASCAL VOC has masks for only some of its images.
    if missing and (mask_root.name != "SegmentationClass" or len(missing) == len(files)):
        raise InputError(f"{missing[0]} has no mask in {mask_root}: add {Path(missing[0]).stem}.png there.")
    files = [file for file in files if _get_key(file) in masks]

    def read_mask(index: int) -> np.ndarray:
        mask_path = masks[_get_key(files[index])]
        with open_image(mask_path) as image:
            values = np.atleast_3d(np.asarray(image))[..., : 1 if image.mode == "LA" else 3]
        if (values != values[..., :1]).any():
            raise InputError(f"{mask_path} has RGB colours: save class indices, as a grey or palette PNG.")
        if values.shape[:2] != (size := read_image_size(root / files[index])):
            raise InputError(f"{mask_path} is {values.shape[:2]} and its image is {size}: make them equal.")
        return values[..., 0].astype(np.int32)

    return AnnotatedSource(build_file_source(path.absolute().name, root, files), read_mask=read_mask)


def load_yolo(path: Path) -> AnnotatedSource:
    """`path` is a data.yaml, the directory of a data set, or that of one split or of its images."""
    root, files = _list_images(_find_yaml_images(path) if path.is_file() else path)
    label_root = _find_sibling_directory(root, ["labels"]) or root
    labels = {
        _get_key(file): label_root / file for file in list_files(label_root) if file.lower().endswith(".txt")
    }
    if not any(_get_key(file) in labels for file in files):
        raise InputError(
            f"{path} has no annotations: pass a COCO JSON file, or images/ with YOLO text files in labels/."
        )
    class_names = _read_class_names(path, root, label_root)

    @cache
    def read_objects(index: int) -> Objects:
        size, label_path = read_image_size(root / files[index]), labels.get(_get_key(files[index]))
        # An image without objects needs no file.
        rows = _parse_yolo_rows(label_path) if label_path else np.zeros((0, 5))
        if class_names and (unknown := set(rows[:, 0].astype(int).tolist()).difference(class_names)):
            raise InputError(
                f"{label_path} has the class {min(unknown)}, which has no name: add it to the names."
            )
        return Objects.from_boxes(str(label_path), size, rows[:, 1:] * (size[::-1] * 2), rows[:, 0])

    return AnnotatedSource(
        build_file_source(path.absolute().name, root, files), read_objects, None, class_names
    )


def _parse_yolo_rows(path: Path) -> np.ndarray:
    """Return rows of class, left, top, right and bottom. A polygon gives its bounding box."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (fields := line.split()):
            continue
        try:
            class_index, *values = map(float, fields)
        except ValueError:
            class_index, values = -1, []
        is_in_range = all(1 - MAX_YOLO_COORDINATE <= value <= MAX_YOLO_COORDINATE for value in values)
        if (
            not (class_index >= 0 and class_index % 1 == 0 and len(values) >= 4 and is_in_range)
            or len(values) % 2
        ):
            raise InputError(
                f"Line {number} of {path} is {line[:60]!r}: write the class index, then the centre x and y, "
                "width and height as fractions of the image, separated by spaces."
            )
        points = np.array(values).reshape(-1, 2)
        if len(points) == 2:
            points = points[0] + np.array([[-0.5], [0.5]]) * points[1]
        rows.append([class_index, *points.min(0), *points.max(0)])
    return np.array(rows).reshape(-1, 5)


def _read_yaml(path: Path) -> dict[str, object]:
    require_package("yaml", "coco", f"Reading {path.name}")
    import yaml

    try:
        return dict(yaml.safe_load(read_text(path)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f" (line {mark.line + 1})" if mark else ""
        raise InputError(
            f"{path} is not a YAML mapping{location}: give it the keys val and names."
        ) from error


def _find_yaml_images(path: Path) -> Path:
    content = _read_yaml(path)
    split = str(content.get("val") or content.get("test") or "")
    # Roboflow writes ../valid/images for a directory beside the file.
    options = [path.parent / str(content.get("path") or "") / split, path.parent / split.removeprefix("../")]
    if not (found := split and next((option for option in options if option.is_dir()), None)):
        raise InputError(
            f"The val entry of {path} is {split!r}, which is no directory: pass that of the images."
        )
    return found


def _read_class_names(path: Path, image_root: Path, label_root: Path) -> dict[int, str]:
    """Read the names from the nearest YAML file that has them, or from classes.txt."""
    image_root = image_root.absolute()
    directories = [label_root, image_root, *image_root.parents[:2]]
    candidates = (each for directory in directories for each in sorted(directory.glob("*.y*ml")))
    for candidate in [path] if path.is_file() else candidates:
        if candidate.suffix.lower() in YAML_SUFFIXES and isinstance(
            names := _read_yaml(candidate).get("names"), list | dict
        ):
            return {
                int(key): str(name)
                for key, name in (names.items() if isinstance(names, dict) else enumerate(names))
            }
    for directory in directories:
        if (listing := directory / "classes.txt").is_file():
            return dict(enumerate(filter(None, map(str.strip, read_text(listing).splitlines()))))
    return {}


def _list_images(path: Path) -> tuple[Path, list[str]]:
    """Return the directory of the images, of the validation split if there is one, and their files."""
    root = path
    while child := _find_child(root, IMAGE_DIRECTORIES) or _find_child(root, EVALUATION_SPLITS):
        root = child
    return root, [file for file in list_files(root) if file.lower().endswith(SUFFIXES)]


def _find_child(directory: Path, names: Iterable[str]) -> Path | None:
    children = {entry.name.lower(): Path(entry) for entry in list_entries(directory) if entry.is_dir()}
    return next((children[name] for name in names if name in children), None)


def _find_sibling_directory(image_root: Path, names: Iterable[str]) -> Path | None:
    """Replace the last part of `image_root` that is one of `IMAGE_DIRECTORIES` by one of `names`."""
    image_root = image_root.absolute()
    for directory in (image_root, image_root.parent):
        if directory.name.lower() in IMAGE_DIRECTORIES and (sibling := _find_child(directory.parent, names)):
            split = sibling / image_root.relative_to(directory)
            return split if split.is_dir() else None
    return None


def _get_key(file: str) -> str:
    return file.rpartition(".")[0].casefold()
