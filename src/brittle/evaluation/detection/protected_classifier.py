"""A classifier with its detector, in one form for the verifier and another for searches."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from brittle.core.classifier import Classifier, ModelOutput, SearchModel, concatenate_output
from brittle.detectors.detector import Detector, DetectorOutput
from brittle.models.search import build_search_model

SAMPLE_SIZE, NOISE_SAMPLE_COUNT = 12, 8
# How many standard deviations a stochastic score must be below the threshold: in a search, which keeps
# its lowest sample, and in the verification of that search's candidates.
SEARCH_SAFETY_MARGIN, VERIFICATION_SAFETY_MARGIN = 2.5, 1.0


@dataclass(frozen=True)
class _SearchClassifier(Classifier):
    """Keeps logits and detector margin separate, so that each one's gradient skips the other's layers."""

    search_function: Callable[[Tensor, Tensor | None], ModelOutput] = field(kw_only=True)

    def predict_for_search(self, images: Tensor, smoothing: Tensor | None = None) -> ModelOutput:
        return self.search_function(images, smoothing)


class ProtectedClassifier:
    """`clean_images` are available to the attacker. `x` and `perturbed` calibrate the search model."""

    def __init__(self, detector: Detector, clean_images: Tensor, x: Tensor, perturbed: Tensor) -> None:
        self.detector, self.clean_images, self.can_reject = detector, clean_images, detector.role == "flags"
        outputs = detector.network.map_batches(self._compute_logits_and_scores, clean_images)
        self.clean_logits, self.clean_scores = outputs[:, :-1], outputs[:, -1].contiguous()
        self._score_std = self._estimate_score_std() if detector.is_stochastic else 0.0
        # From the search's latest forward pass, for a loss that needs more than the score.
        self.last_output: DetectorOutput
        # Folding and smoothing are calibrated on the logits, and then applied to the detector's whole pass.
        classifier = Classifier(lambda images: detector.inspect(images).logits, detector.network.class_count)
        self._search_model: Any = build_search_model(
            classifier, x[:SAMPLE_SIZE], perturbed[:SAMPLE_SIZE]
        ).search_model

    @property
    def deployed(self) -> Classifier:
        """The unmodified classifier and detector, which verify every example."""
        return self._build_classifier(self.detector.threshold)

    @property
    def clean_accepted(self) -> Tensor:
        """Which of `clean_images` a search treats as accepted."""
        return self.clean_scores <= self.detector.threshold - SEARCH_SAFETY_MARGIN * self._score_std

    @property
    def median_logit_margin(self) -> float:
        """The median difference between the two largest logits of a clean image."""
        return float(self.clean_logits.topk(2).values.diff().neg().median())

    def is_rejected(self, images: Tensor) -> Tensor:
        return self.detector.network.map_batches(self.detector, images) > self.detector.threshold

    def build_search_classifier(self, threshold_offset: float = 0.0, noise_scale: float = 1.0) -> Classifier:
        """Return a classifier whose search model computes the logits and the score in one pass.

        Its threshold is lowered by `threshold_offset` times the distance to the median clean score.
        `noise_scale` multiplies the safety margins for a stochastic score.
        """
        score_std = noise_scale * self._score_std
        detector, base = self.detector, self._search_model or SearchModel(lambda images, _: images)
        median_gap = max(0.0, detector.threshold - float(self.clean_scores.median()))
        threshold = detector.threshold - threshold_offset * median_gap
        # One margin tolerance applies to the logits and the detector margin, so the latter is normalised.
        scale = median_gap or float(self.clean_scores.std()) or 1.0
        inspect: Any = (
            cast(Any, base.compute_logits).with_model(detector.inspect)
            if self._search_model
            else lambda images, _: detector.inspect(images)
        )

        def predict(images: Tensor, smoothing: Tensor | None) -> ModelOutput:
            output = self.last_output = inspect(images, smoothing)
            if not self.can_reject:
                return ModelOutput(output.logits)
            margin = detector.compute_score(output) - threshold + SEARCH_SAFETY_MARGIN * score_std
            return ModelOutput(output.logits, margin / scale)

        classifier = self._build_classifier(threshold - VERIFICATION_SAFETY_MARGIN * score_std)
        # Padding would add rows to `last_output`.
        search_model = replace(
            base,
            compute_logits=lambda *arguments: concatenate_output(predict(*arguments)),
            static_shapes=False,
        )
        return _SearchClassifier(
            **vars(replace(classifier, search_model=search_model)), search_function=predict
        )

    def _build_classifier(self, threshold: float) -> Classifier:
        detector = self.detector
        compute_margin = (lambda images: detector(images) - threshold) if self.can_reject else None
        return Classifier(
            detector.classify,
            detector.network.class_count,
            compute_margin,
            is_stochastic=detector.is_stochastic,
        )

    def _compute_logits_and_scores(self, images: Tensor) -> Tensor:
        output = self.detector.inspect(images)
        return concatenate_output(ModelOutput(output.logits, self.detector.compute_score(output)))

    def _estimate_score_std(self) -> float:
        """Return the median standard deviation of the score on the clean images nearest the threshold."""
        images = self.clean_images[
            (self.clean_scores - self.detector.threshold).abs().argsort()[: 2 * SAMPLE_SIZE]
        ]
        samples = [
            self.detector.network.map_batches(self.detector, images) for _ in range(NOISE_SAMPLE_COUNT)
        ]
        return float(torch.stack(samples).std(0).median())
