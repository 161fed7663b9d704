"""Criteria for top-k classification, multi-label classification and verification."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from brittle.core.classifier import ModelOutput
from brittle.core.criterion import ClassificationCriterion, gather_class_logits, mask_class_logits
from brittle.core.task_criterion import Measurements, TaskCriterion

# The temperature of the soft minimum over `top_k` rival logits, as a fraction of the largest gap.
TOP_K_TEMPERATURE = 0.5


@dataclass(frozen=True)
class TopKCriterion(TaskCriterion):
    """Requires `top_k` classes to rank above `label`. A candidate is a class that must be among them."""

    top_k: int

    def count_classes(self, output_count: int) -> int:
        return output_count

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        last_rival = mask_class_logits(logits, self.label).topk(self.top_k).values[:, -1:]
        label = self.label[:, None]
        return logits.minimum(last_rival).scatter(1, label, logits.gather(1, label))

    def compute_accuracy(self, logits: Tensor) -> Tensor:
        # As with `argmax`, a tie goes to the lower index.
        own, label = gather_class_logits(logits, self.label)[:, None], self.label[:, None]
        is_earlier = torch.arange(logits.shape[1], device=logits.device) < label
        return (((logits > own) | ((logits == own) & is_earlier)).sum(1) < self.top_k).float()

    def compute_loss(self, logits: Tensor, candidate_index: Tensor | None) -> Tensor:
        """Return a soft minimum of the margins of the top rivals: each step must raise all that trail."""
        priority = mask_class_logits(logits.detach(), self.label)
        if candidate_index is not None:
            priority = priority.scatter(1, candidate_index[:, None], math.inf)
        margins = logits.gather(1, priority.topk(self.top_k).indices) - logits.gather(1, self.label[:, None])
        worst = margins.detach().amin(1, keepdim=True)
        weights = ((worst - margins.detach()) / (TOP_K_TEMPERATURE * worst.abs() + 1e-12)).softmax(1)
        return (weights * margins).sum(1)

    def predict_classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._classification.predict_classes(logits)


@dataclass(frozen=True)
class MultiLabelCriterion(TaskCriterion):
    """Requires any label to be wrong. `label` is 0, and candidate k + 1 is an error in label k."""

    # Each of shape (N, labels). A label is predicted where its logit exceeds its threshold.
    output_indices: Tensor
    is_present: Tensor
    logit_thresholds: Tensor

    def count_classes(self, output_count: int) -> int:
        return 1 + self.is_present.shape[1]

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        return functional.pad(self.compute_label_margins(logits), (1, 0))

    def compute_label_margins(self, logits: Tensor) -> Tensor:
        """Return each label's distance to its threshold, positive on the wrong side."""
        excess = logits.gather(1, self.output_indices) - self.logit_thresholds
        return (-excess).where(self.is_present, excess)

    def compute_part_scores(self, logits: Tensor) -> Tensor:
        return -self.compute_label_margins(logits)

    def find_wrong_labels(self, logits: Tensor) -> Tensor:
        return (logits.gather(1, self.output_indices) > self.logit_thresholds) != self.is_present

    def compute_accuracy(self, logits: Tensor) -> Tensor:
        return (~self.find_wrong_labels(logits).any(1)).float()

    def predict_classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return 0 or the worst label's candidate, and the probability of that label's predicted state."""
        is_wrong = self.find_wrong_labels(logits)
        worst = self.compute_label_margins(logits).argmax(1)
        logit = gather_class_logits(logits.gather(1, self.output_indices), worst)
        is_predicted = gather_class_logits(is_wrong != self.is_present, worst)
        confidence = logit.where(is_predicted, -logit).sigmoid().nan_to_num(1.0)
        return (worst + 1) * is_wrong.any(1), confidence

    def measure_outputs(self, logits: Tensor) -> Measurements:
        return {
            "is_wrong": self.find_wrong_labels(logits),
            "saturated_fraction": torch.zeros_like(logits[:, 0]),
        }

    def merge_measurements(self, stored: Measurements, measured: Measurements) -> Measurements:
        return {"is_wrong": stored["is_wrong"] | measured["is_wrong"]}

    def select_labels(self, indices: Tensor, label_indices: Tensor) -> "MultiLabelCriterion":
        """Return the criterion with one row per (sample, label) pair, in which only that label counts."""
        columns = (self.output_indices, self.is_present, self.logit_thresholds)
        return MultiLabelCriterion(
            self.label[indices], *(values[indices, label_indices][:, None] for values in columns)
        )


@dataclass(frozen=True)
class IdentityCriterion(ClassificationCriterion):
    """Verification against enrolled identities, whose logits are followed by one for no match.

    Only the claimed identity competes with that: `target` for impersonation, or else `label` for dodging.
    """

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        columns = torch.arange(logits.shape[1], device=logits.device)
        claimed = self.label if self.target is None else self.target
        return logits.where((columns == claimed[:, None]) | (columns == logits.shape[1] - 1), -math.inf)

    def is_adversarial(self, output: ModelOutput) -> Tensor:
        return super().is_adversarial(self.convert_output(output))

    def compute_margin(self, output: ModelOutput) -> Tensor:
        return super().compute_margin(self.convert_output(output))

    def predict_classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return super().predict_classes(self.compute_class_scores(logits))

    def convert_output(self, output: ModelOutput) -> ModelOutput:
        return output._replace(logits=self.compute_class_scores(output.logits))


@dataclass(frozen=True)
class VerificationCriterion(TaskCriterion):
    """Requires the wrong decision on a pair. `label` is 1 for the same identity, and 0 for another."""

    # The unit-norm embedding of each reference image.
    reference: Tensor
    # A pair is accepted where its cosine similarity exceeds this.
    threshold: Tensor

    def count_classes(self, output_count: int) -> int:
        return 2

    def compute_similarity(self, embeddings: Tensor) -> Tensor:
        return (embeddings * self.reference).sum(1)

    def compute_class_scores(self, logits: Tensor) -> Tensor:
        return torch.stack([self.threshold, self.compute_similarity(logits)], 1)

    def predict_classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        similarity = self.compute_similarity(logits)
        return (similarity > self.threshold).long(), similarity.nan_to_num(0.0)

    def measure_outputs(self, logits: Tensor) -> Measurements:
        """The sign makes a higher value worse for genuine and impostor pairs alike."""
        return {"signed_similarity": self.compute_similarity(logits) * (1 - 2 * self.label)}

    def merge_measurements(self, stored: Measurements, measured: Measurements) -> Measurements:
        return {name: values.fmax(measured[name]) for name, values in stored.items()}
