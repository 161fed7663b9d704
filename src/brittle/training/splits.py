"""Training, validation and test splits that have no image in common."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brittle.core.errors import InputError
from brittle.core.threat import from_levels, to_levels
from brittle.data import ImageSet
from brittle.schemas.training import TrainingSplitSizes

# Larger data is read from its source for each batch.
MAX_CACHED_BYTES = 2**32
MIN_IMAGES = 20
MAX_VALIDATION_IMAGES, MAX_TEST_IMAGES = 500, 1000
# Enough impostor pairs to calibrate a threshold to a false accept rate of 1%.
MIN_VERIFICATION_IMAGES, MIN_IDENTITIES = 32, 3
BLOCK_VALUES = 2**22


class ImageCache:
    """Indexes an `ImageSet` by a tensor of indices. Images on the 8-bit grid are cached as uint8."""

    def __init__(self, images: ImageSet) -> None:
        self.images, image_values = images, images.read_images(0, 1).numel()
        block_size, blocks, byte_count = max(1, BLOCK_VALUES // image_values), [], 0
        # One hash of the pixels per image, to detect duplicates.
        self.hashes: list[int] = []
        for start in range(0, len(images), block_size):
            x = images.read_images(start, start + block_size)
            levels = to_levels(x)
            self.hashes += [hash(image.tobytes()) for image in x.numpy()]
            blocks.append(levels.byte() if from_levels(levels).equal(x) else x)
            byte_count += blocks[-1].nbytes
            if byte_count > MAX_CACHED_BYTES:
                blocks.clear()
        if len({block.dtype for block in blocks}) > 1:
            blocks = [_to_float(block) for block in blocks]
        self._cached = torch.cat(blocks) if blocks else None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: Tensor) -> Tensor:
        if self._cached is None:
            return torch.cat([self.images.read_images(index, index + 1) for index in indices.tolist()])
        return _to_float(self._cached[indices])


def _to_float(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else from_levels(images.float())


@dataclass(frozen=True)
class DataSplit:
    cache: ImageCache
    # Into `cache`.
    indices: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, split_indices: Tensor) -> Tensor:
        return self.cache[self.indices[split_indices]]

    def read_all(self) -> tuple[Tensor, Tensor]:
        return self.cache[self.indices], self.labels


@dataclass(frozen=True)
class DataSplits:
    training: DataSplit
    validation: DataSplit
    test: DataSplit
    duplicate_count: int

    @property
    def sizes(self) -> TrainingSplitSizes:
        counts = {name: len(getattr(self, name)) for name in ("training", "validation", "test")}
        return TrainingSplitSizes(**counts, duplicates=self.duplicate_count)


def split_dataset(
    data: tuple[ImageSet, Tensor],
    test_data: tuple[ImageSet, Tensor] | None,
    validation_count: int | None,
    test_count: int | None,
    seed: int,
    by_identity: bool = False,
) -> DataSplits:
    """Split (images, labels) at random. Each count defaults to at most a tenth of the images.

    `test_data` replaces the test split. Duplicates of test and validation images are dropped from the rest.
    With `by_identity`, all images with the same label are in the same split.
    """
    (images, labels), image_count = data, len(data[0])
    if image_count < MIN_IMAGES:
        raise InputError(f"{images.name} has {image_count} images: training needs at least {MIN_IMAGES}.")
    cache = ImageCache(images)
    remaining = torch.randperm(image_count, generator=torch.Generator().manual_seed(seed % 2**63)).tolist()
    default_count, identities = image_count // 10, labels.tolist() if by_identity else []
    if by_identity:
        default_count = max(default_count, MIN_VERIFICATION_IMAGES)
        # Sorted by each identity's position in a permutation, regardless of its number of images.
        positions = list(remaining)
        remaining.sort(key=lambda index: positions[identities[index]])

    def take_split(count: int) -> DataSplit:
        if by_identity:
            ordered = [identities[index] for index in remaining]
            taken = {*ordered[:count], *list(dict.fromkeys(ordered))[:MIN_IDENTITIES]}
            count = sum(identity in taken for identity in ordered)
        indices = torch.tensor(sorted(remaining[:count]), dtype=torch.long)
        del remaining[:count]
        return DataSplit(cache, indices, labels[indices])

    def drop_duplicates(split: DataSplit) -> None:
        hashes = {split.cache.hashes[index] for index in split.indices.tolist()}
        remaining[:] = [index for index in remaining if cache.hashes[index] not in hashes]

    if test_data:
        test = DataSplit(ImageCache(test_data[0]), torch.arange(len(test_data[0])), test_data[1])
    else:
        test = take_split(test_count or min(MAX_TEST_IMAGES, default_count))
    drop_duplicates(test)
    validation = take_split(validation_count or min(MAX_VALIDATION_IMAGES, default_count))
    drop_duplicates(validation)
    if len(remaining) < MIN_IMAGES // 2:
        raise InputError(
            f"Only {len(remaining)} images of {images.name} remain for training after removing the "
            "validation and test images and their duplicates: provide more images, or others as `test`."
        )
    training = take_split(image_count)
    used_count = len(training) + len(validation) + (0 if test_data else len(test))
    return DataSplits(training, validation, test, image_count - used_count)
