import threading

import pytest
import torch

from brittle.runtime.process_group import ProcessGroup
from brittle.schemas.training import TrainingSchedule
from brittle.training.batches import BatchLoader
from brittle.training.class_weights import compute_image_weights, parse_class_weights

IMAGES, INDICES = torch.arange(40.0).view(-1, 1, 1, 1), torch.arange(40)
SCHEDULE, CPU = TrainingSchedule(batch_size=10), torch.device("cpu")


def load_epoch(loader):
    batches = [batch for step in range(loader.steps_per_epoch) for batch in loader.load_block(step)]
    return [torch.cat([getattr(batch, name) for batch in batches]) for name in ("x", "y", "keys")]


def test_weighted_epoch_repeats_images_in_proportion_with_distinct_keys():
    weights = torch.tensor([5.0, 0, 0, 1, 1, 1, 0, 0]).repeat(5)
    x, y, keys = load_epoch(BatchLoader(IMAGES, INDICES, SCHEDULE, CPU, weights=weights))
    assert x.flatten().equal(y.float())
    assert y.bincount(minlength=40).equal(weights.long())
    assert len(keys.unique()) == 40


def test_ranks_divide_a_weighted_batch():
    def load_labels(rank, size):
        group = ProcessGroup(rank, size)
        return next(BatchLoader(IMAGES, INDICES, SCHEDULE, CPU, group, INDICES + 1).load_block(0)).y

    assert torch.stack([load_labels(0, 2), load_labels(1, 2)], 1).flatten().equal(load_labels(0, 1))


def test_batches_after_the_first_are_read_in_a_thread():
    is_main_thread = []

    class Indexer:
        def __getitem__(self, indices):
            is_main_thread.append(threading.current_thread() is threading.main_thread())
            return IMAGES[indices]

    loader = BatchLoader(Indexer(), INDICES, SCHEDULE, CPU)
    assert load_epoch(loader)[0].equal(load_epoch(BatchLoader(IMAGES, INDICES, SCHEDULE, CPU))[0])
    loader.wait_for_prefetch()
    assert is_main_thread == [True, False, False, False, False]


def test_multi_label_image_has_the_weight_of_its_rarest_label():
    y = torch.tensor([[1, 0], [1, 1], [0, 0], [0, 0]])
    weights = parse_class_weights("balanced", ["cat", "dog"], y)
    assert compute_image_weights(weights, y).tolist() == pytest.approx([2, 4, 1, 1])
    assert parse_class_weights({"dog": "3"}, ["cat", "dog"], y) == [1, 3]
