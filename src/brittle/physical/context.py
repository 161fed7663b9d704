"""A physical attack's interface to the model and the data, which counts every pass, and its losses."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from brittle.core.classifier import Classifier, ModelOutput, SearchModel, concatenate_output
from brittle.core.criterion import ClassificationCriterion, gather_class_logits, mask_class_logits
from brittle.core.draws import derive, fork_rng, make_sample_keys, sample_uniform
from brittle.core.errors import InputError
from brittle.core.masked_logits import compute_mean_logit
from brittle.core.patch_threat import PatchThreatModel
from brittle.core.task_criteria import IdentityCriterion
from brittle.core.threat import ThreatModel
from brittle.core.verifier import MAJORITY_SAMPLE_COUNT, VerificationResult, verify_candidates
from brittle.models.search import optimize_for_search
from brittle.physical.object_patch import ObjectPatch
from brittle.runtime.context import CleanPredictions, EvaluationContext
from brittle.schemas.base import Check

# On smaller images, the casts cost as much as bfloat16 arithmetic saves.
MIN_AUTOCAST_VALUES = 2**15
AUTOCAST_TEST_IMAGES = 2
# The largest logit error under autocast, as a fraction of the gap between the top and the median logit.
AUTOCAST_TOLERANCE = 0.05


class AttackBatch(NamedTuple):
    """Images `x` of shape (N, C, H, W), with their `indices` in the evaluated data and their random keys."""

    indices: Tensor
    x: Tensor
    criterion: ClassificationCriterion
    keys: Tensor

    def select(self, index: Tensor | slice) -> "AttackBatch":
        return AttackBatch(self.indices[index], self.x[index], self.criterion.select(index), self.keys[index])

    def select_views(self, threat_model: PatchThreatModel) -> PatchThreatModel:
        """Return `threat_model`, which describes all evaluated images, for these images and keys."""
        if isinstance(threat_model, ObjectPatch):
            threat_model = replace(threat_model, boxes=threat_model.boxes[self.indices])
        return threat_model.with_view_keys(self.keys)

    def fold_in_keys(self, *labels: int | str | Tensor) -> "AttackBatch":
        return self._replace(keys=derive(self.keys, *labels))

    def apply_patch(self, threat_model: PatchThreatModel, textures: Tensor) -> Tensor:
        """Render one texture on each image, in the view that its key selects."""
        return self.select_views(threat_model).to_model_input(self.x, textures)


class CleanResults(NamedTuple):
    """The predictions for all clean images. Each field has shape (image_count,)."""

    label: Tensor
    predicted: Tensor
    confidence: Tensor
    correct: Tensor
    # Neither adversarial when clean nor labelled with its target.
    is_attackable: Tensor


@dataclass
class PhysicalAttackContext:
    evaluation: EvaluationContext
    seed: int = 0
    # One class index per image, on the device.
    targets: Tensor | None = None
    on_step: Callable[..., None] = lambda *progress: None
    criterion_type: type[ClassificationCriterion] = ClassificationCriterion
    # For an object detector, the `boxes` of an `ObjectPatch` for all images, on the device.
    boxes: Tensor | None = None
    # The optimised textures. A resumed run or a worker receives them, and the attack then skips its search.
    textures: Tensor | None = None
    forward_count: int = 0
    backward_count: int = 0
    # Images on which the search failed with a zero gradient.
    zero_gradient_count: int = 0
    checks: list[Check] = field(default_factory=list)

    @property
    def image_size(self) -> tuple[int, int]:
        return self.evaluation.images.shape[1:]

    @cached_property
    def search_classifier(self) -> Classifier:
        images = self.evaluation.sample_images
        # Forked, so that it does not matter which shard first needs it.
        with fork_rng(self.evaluation.device, self.seed):
            return enable_cpu_autocast(optimize_for_search(self.evaluation.classifier, images), images)

    @cached_property
    def keys(self) -> Tensor:
        return make_sample_keys(
            self.seed, torch.tensor(self.evaluation.images.source_indices, device=self.evaluation.device)
        )

    @cached_property
    def clean(self) -> CleanResults:
        shards = []
        for shard in self.evaluation.shard_ranges:
            self.on_step()
            x, labels, source_indices = self.evaluation.read_batch(shard)
            clean = self.evaluation.predict_clean(x, source_indices, labels)
            target = None if self.targets is None else self.targets[shard.start : shard.stop]
            is_attackable = ~clean.is_adversarial(self.criterion_type(clean.label, target))
            if target is not None:
                is_attackable &= target != clean.label
            if isinstance(own := self.criterion_type(clean.label), IdentityCriterion):
                outputs = list(map(own.convert_output, clean.outputs))
                clean = CleanPredictions.from_outputs(outputs, source_indices, labels)
            confidence = clean.mean_output.logits.softmax(1).amax(1).nan_to_num(1.0)
            shards.append((clean.label, clean.predicted, confidence, clean.correct, is_attackable))
            self.forward_count += len(x) * len(clean.outputs)
        results = CleanResults(*map(torch.cat, zip(*shards, strict=True)))
        if not results.is_attackable.any():
            reason = "misclassified" if self.targets is None else "labelled or predicted as `target`"
            raise InputError(
                f"Every image is already {reason}, so there is nothing to attack: "
                "check the labels and the model's preprocessing."
            )
        return results

    def shuffle_indices(self, indices: Tensor) -> Tensor:
        return indices[sample_uniform(derive(self.keys[indices], "split"), 1)[:, 0].argsort(stable=True)]

    def read_batch(self, indices: Tensor, x: Tensor | None = None) -> AttackBatch:
        """Build the batch for `indices`, and read the images unless `x` holds them."""
        if x is None:
            x = torch.cat(
                [self.evaluation.images.read_images(index, index + 1) for index in indices.tolist()]
            )
        return AttackBatch(
            indices,
            x.to(self.evaluation.device),
            self.criterion_type(self.clean.label, self.targets).select(indices),
            self.keys[indices],
        )

    def track_steps(self, step_count: int, message: str) -> Iterator[int]:
        """Iterate over `range(step_count)`, and report progress under `message`."""
        for step in range(step_count):
            self.on_step(step / step_count, message)
            yield step

    def verify_candidates(
        self, threat_model: ThreatModel, batch: AttackBatch, points: Tensor, measure_distance: bool
    ) -> VerificationResult:
        classifier, batching = self.evaluation.classifier, self.evaluation.batching
        self.on_step()
        self.forward_count += len(points) * (MAJORITY_SAMPLE_COUNT if classifier.is_stochastic else 1)
        return verify_candidates(
            classifier, threat_model, batch.criterion, batch.x, points, batching, measure_distance
        )

    def compute_losses(self, threat_model: PatchThreatModel, batch: AttackBatch, textures: Tensor) -> Tensor:
        """Return the log loss of each image with its texture applied, without gradients."""
        classifier = self.search_classifier

        def compute_chunk(chunk: slice) -> Tensor:
            images = batch.select(chunk)
            output = classifier.predict_for_search(images.apply_patch(threat_model, textures[chunk]))
            return compute_log_loss(output, images.criterion)

        self.forward_count += len(textures)
        with torch.no_grad():
            return torch.cat(self.evaluation.batching.map_batches(len(textures), compute_chunk))

    def compute_gradients(
        self,
        threat_model: PatchThreatModel,
        batch: AttackBatch,
        textures: Tensor,
        loss: Callable[[ModelOutput, ClassificationCriterion], Tensor],
        smoothing: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """Return each image's loss and its gradient in `textures`, with ReLUs smoothed by `smoothing`."""
        classifier = self.search_classifier

        def compute_chunk(chunk: slice) -> tuple[Tensor, Tensor]:
            images, leaf = batch.select(chunk), textures[chunk].detach().requires_grad_()
            widths = leaf.new_full((len(leaf), 2), smoothing) if smoothing else None
            output = classifier.predict_for_search(images.apply_patch(threat_model, leaf), widths)
            losses = loss(output, images.criterion)
            return losses.detach(), torch.autograd.grad(losses.sum(), leaf)[0].nan_to_num(0, 0, 0)

        self.on_step()
        self.forward_count += len(textures)
        self.backward_count += len(textures)
        with torch.enable_grad():
            chunks = self.evaluation.batching.map_batches(len(textures), compute_chunk)
        losses, gradients = map(torch.cat, zip(*chunks, strict=True))
        return losses, gradients


def compute_log_loss(output: ModelOutput, criterion: ClassificationCriterion) -> Tensor:
    """Return -log P(success) per image, so that a shared texture concentrates on the images that resist."""
    loss = softplus(_compute_failure_log_odds(output.logits, criterion))
    return loss if output.detector_margin is None else loss + softplus(output.detector_margin)


def compute_unbounded_margin_loss(output: ModelOutput, criterion: ClassificationCriterion) -> Tensor:
    """Return a loss that keeps its gradient after success, and with a target ignores the true class."""
    if criterion.target is None:
        return _compute_failure_log_odds(output.logits, criterion)
    return compute_mean_logit(output.logits) - gather_class_logits(output.logits, criterion.target)


def _compute_failure_log_odds(logits: Tensor, criterion: ClassificationCriterion) -> Tensor:
    """Unlike probabilities, log-odds keep their gradient where the softmax saturates."""
    logits = criterion.compute_class_scores(logits)
    classes = criterion.label if criterion.target is None else criterion.target
    log_odds = gather_class_logits(logits, classes) - mask_class_logits(logits, classes).logsumexp(1)
    return log_odds if criterion.target is None else -log_odds


def enable_cpu_autocast(classifier: Classifier, sample_images: Tensor) -> Classifier:
    """Return `classifier` with a bfloat16 search model, or unchanged if that is slower or inaccurate."""
    device = sample_images.device
    is_small = sample_images[0].numel() < MIN_AUTOCAST_VALUES
    if classifier.is_stochastic or classifier.detector or is_small or not _supports_bfloat16(device):
        return classifier

    def compute_logits(images: Tensor, smoothing: Tensor | None) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return concatenate_output(classifier.predict_for_search(images, smoothing)).float()

    images = sample_images[:AUTOCAST_TEST_IMAGES]
    # An exception means only that this model does not run under autocast.
    with suppress(Exception), torch.enable_grad():
        expected = concatenate_output(classifier.predict_for_search(images.clone()))
        leaf = images.clone().requires_grad_(classifier.differentiable)
        actual = compute_logits(leaf.clone(), None)
        if classifier.differentiable:
            torch.autograd.grad(actual[:, 0].sum(), leaf)
        error = float((actual.detach() - expected).abs().max())
        if error <= AUTOCAST_TOLERANCE * float((expected.amax(1) - expected.median(1).values).mean()):
            search_model = classifier.search_model or SearchModel(compute_logits)
            tolerance = max(search_model.margin_tolerance, 2 * error)
            search_model = replace(search_model, compute_logits=compute_logits, margin_tolerance=tolerance)
            return replace(classifier, search_model=search_model)
    return classifier


def _supports_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
