"""Typed counts that the audit collects in each shard. `checks.build_checks` interprets their sum."""

import operator
from dataclasses import dataclass, field

from brittle.core.record import Access
from brittle.evaluation.audit.diagnosis import Diagnosis


@dataclass(frozen=True)
class SanityCheckResult:
    """The outcome of one sanity check at one norm and radius."""

    check_id: str
    norm: str
    eps: float
    tested_count: int
    # Images on which the outcome contradicts what working gradients imply.
    violation_count: int

    @property
    def is_failed(self) -> bool:
        """Whether the violations are systematic. A single one is not, unless only one image was tested."""
        if self.check_id in ("more_steps", "transfer"):
            return self.violation_count >= max(3, 0.05 * self.tested_count)
        # Eight steps from a random start can reach a worse local optimum by chance.
        min_count = 2 if self.check_id == "one_step" else min(2, self.tested_count)
        return self.violation_count >= max(1, min_count, 0.5 * self.tested_count)


@dataclass
class AuditDiagnostics:
    """Sum shards with `sum(items, AuditDiagnostics())`: counts add, flags are ORed, lists concatenate.

    Except for `image_count` and `correct_count`, an image counts once per norm and radius.
    """

    image_count: int = 0
    correct_count: int = 0
    is_labelled: bool = False
    is_stochastic: bool = False
    # The (norm, radius) pairs attacked, and those at which gradient masking was detected.
    radius_count: int = 0
    escalation_count: int = 0
    attacked_count: int = 0
    unbroken_count: int = 0

    # Whether the whole model was attacked without gradients, and whether it exposed labels only.
    lacks_gradients: bool = False
    lacks_scores: bool = False
    # Descriptions of the approximations that replaced the true gradient.
    gradient_approximations: list[str] = field(default_factory=list)
    zero_gradient_count: int = 0
    # Images left unbroken by query attacks: all, those whose finite differences used tiles larger than one
    # value or met a pixel curve, and those whose margin never changed.
    query_unbroken_count: int = 0
    coarse_tiling_count: int = 0
    constant_score_count: int = 0
    # Without gradients: the queries of each broken and each unbroken image, at the largest radius of a norm.
    success_query_counts: list[int] = field(default_factory=list)
    failure_query_counts: list[int] = field(default_factory=list)
    # Unbroken images whose attacks a total query budget shortened, and their queries at each such radius.
    budget_limited_count: int = 0
    budget_limited_queries: list[int] = field(default_factory=list)

    # Symptoms of an output margin that misleads. The counts are of unbroken images.
    has_backward_pass: bool = False
    has_repeated_layers: bool = False
    has_discontinuous_margin: bool = False
    has_piecewise_constant_margin: bool = False
    clustered_margin_count: int = 0
    # Descriptions of the losses that won a competition between surrogate losses and the output margin.
    selected_losses: list[str] = field(default_factory=list)
    is_output_margin_replaced: bool = False
    # Whether the model has internal scores or a backward pass that the effort's attacks do not use.
    has_ignored_scores: bool = False
    # Examples that the selected loss's scores classify correctly by a wide margin.
    unexplained_example_count: int = 0
    # Unbroken images on which the selected loss's scores are misclassified but the real model's are not.
    transfer_failure_count: int = 0
    # Images that the selected loss left unbroken and another one broke.
    other_loss_success_count: int = 0
    # Unbroken images of a model with a backward pass that no gradient describes.
    undifferentiated_count: int = 0

    # Square runs on images that gradient attacks left unbroken: all, successful, and outperforming.
    square_run_count: int = 0
    square_success_count: int = 0
    square_outperformed_count: int = 0

    # Images whose undefended classifier is broken, those that stay unbroken because of the detector, and
    # those of the latter with a zero detector gradient.
    classifier_broken_count: int = 0
    detector_unbroken_count: int = 0
    detector_zero_gradient_count: int = 0
    # Whether AutoAttack, which does not adapt to a detector, left an image unbroken behind one.
    is_detector_ignored: bool = False

    # Stochastic models, in summed expected accuracy. The convergence test's images, whether it was extended,
    # and what its last attacks still gained.
    convergence_test_count: int = 0
    has_extended_convergence_test: bool = False
    unconverged_gain: float = 0.0
    # The accuracy that remains where every gradient estimator was biased, and where an inexact one could not
    # be validated.
    biased_gradient_accuracy: float = 0.0
    unvalidated_gradient_accuracy: float = 0.0

    # Whether a quantised model was searched through its dequantised copy, or could not be.
    has_dequantized_copy: bool = False
    lacks_dequantized_copy: bool = False
    # Images broken by the search on the quantised runtime, and those of them broken in its last round.
    rounding_success_count: int = 0
    late_rounding_success_count: int = 0
    # Unbroken images that the copy misclassifies.
    copy_only_success_count: int = 0

    # The final result of each sanity check, and the identifiers of those that failed before escalation.
    check_results: list[SanityCheckResult] = field(default_factory=list)
    initially_failed_checks: list[str] = field(default_factory=list)
    # For other shards to reuse, if this is the pilot shard and has no masking symptoms.
    diagnoses: list[Diagnosis] = field(default_factory=list)

    def __add__(self, other: "AuditDiagnostics") -> "AuditDiagnostics":
        return AuditDiagnostics(
            **{
                name: (operator.or_ if isinstance(value, bool) else operator.add)(value, getattr(other, name))
                for name, value in vars(self).items()
            }
        )

    @property
    def needs_escalation(self) -> bool:
        """Whether gradient masking was detected, which requires a second pass over the other shards."""
        return self.escalation_count > 0

    @property
    def has_masking_symptoms(self) -> bool:
        """Whether the search needed, or may need, more than the true gradient of the output margin."""
        return any(
            [
                self.needs_escalation,
                self.initially_failed_checks,
                self.square_outperformed_count,
                self.lacks_gradients,
                self.gradient_approximations,
                self.zero_gradient_count,
                self.selected_losses,
                self.is_output_margin_replaced,
                self.has_backward_pass,
                self.has_repeated_layers,
                self.has_discontinuous_margin,
                self.clustered_margin_count,
                self.has_dequantized_copy,
                self.lacks_dequantized_copy,
            ]
        )

    def get_effective_access(self, offered: Access) -> Access:
        """Return the access that the attacks had: "scores" if the `offered` gradients were unusable."""
        return "scores" if offered == "gradients" and self.lacks_gradients else offered

    def record_square_runs(self, run_count: int, success_count: int, outperformed_count: int) -> None:
        self.square_run_count += run_count
        self.square_success_count += success_count
        self.square_outperformed_count += outperformed_count
