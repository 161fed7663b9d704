"""The allocation for a `GradedCriterion`: every image counts, so each is attacked until its gains end."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.core.classifier import ModelOutput
from brittle.core.graded_criterion import GradedCriterion
from brittle.core.rows import Rows
from brittle.evaluation.audit.config import AuditConfig
from brittle.evaluation.audit.context import AuditContext
from brittle.evaluation.audit.diagnostics import SanityCheckResult
from brittle.evaluation.audit.successive_halving import SuccessiveHalving

# A score counts parts, whereas the tolerance of a search model is in the units of its largest output.
MAX_MARGIN_TOLERANCE = 0.05
# A repeat starts at the best point, with smaller steps and a loss that has had part of its annealing.
REPEAT_STEP_SCALE, REPEAT_INITIAL_PROGRESS = 0.4, 0.5
# One step across the whole ball, which is optimal where the model is linear.
TARGETED_STEP_SCALE, TARGETED_TRIAL_IMAGE_COUNT = 2.0, 16
# A last repeat that gains this fraction of an image's clean score violates the `more_steps` check.
MAX_FINAL_GAIN = 0.1


@dataclass(frozen=True)
class GradedBudget:
    steps: int
    # An image gets another run of half the steps while its last gained `min_gain` of its clean score.
    max_repeat_count: int
    min_gain: float


QUICK_BUDGET = GradedBudget(6, 0, 1.0)
STANDARD_BUDGET = GradedBudget(16, 4, 0.01)
THOROUGH_BUDGET = GradedBudget(80, 8, 0.002)
# The standard budget of the joint search on parts that the task then attacks separately.
JOINT_BUDGET = GradedBudget(8, 4, 0.01)


def get_graded_budget(config: AuditConfig) -> GradedBudget:
    if config.passes_per_unbroken_image:
        return THOROUGH_BUDGET
    return STANDARD_BUDGET if config.escalates else QUICK_BUDGET


def adapt_graded_config(config: AuditConfig) -> AuditConfig:
    """Test on fewer images, since each has many parts, and expect the loss to saturate within the ball."""
    is_thorough = get_graded_budget(config) is THOROUGH_BUDGET
    image_count = 4 if is_thorough else 1
    return replace(
        config,
        calibration_image_range=(2, 6),
        min_gain_ratios=((0.02, 0.5), (1.0, 0.0)),
        min_linear_fraction=0.5,
        gradient_trial_image_count=4 * image_count,
        jitter_pass_counts=config.jitter_pass_counts[:image_count],
        black_box_check=replace(config.black_box_check, min_count=image_count, full_run_count=1),
        sanity_image_count=2 * image_count,
        repeated_sanity_image_count=8 * image_count,
        noise_sample_count=4 * image_count,
    )


def run_graded_pgd(
    context: AuditContext, stage_id: str, rows: Rows, steps: int, initial_progress: float = 0.0
) -> None:
    """Run PGD on the criterion's search loss, which is annealed from `initial_progress` to 1."""
    search_model = context.probe.classifier.search_model
    pass_count = steps * (search_model.pass_count if search_model else 1)
    rows.smoothing = context.probe.x.new_full((len(rows), 2), context.config.default_smoothing)
    attack = SmoothedPGD(steps, loss=partial(_compute_annealed_loss, initial_progress, pass_count))
    context.run_attack(stage_id, attack, rows, steps=steps)


def _compute_annealed_loss(
    initial_progress: float, pass_count: int, output: ModelOutput, rows: Rows
) -> Tensor:
    criterion = replace(cast(GradedCriterion, rows.criterion), part_targets=vars(rows).get("part_targets"))
    progress = initial_progress + (1 - initial_progress) * rows.backward_count / pass_count
    return criterion.compute_search_loss(output.logits, progress.clamp(max=1))


class GradedSearch(SuccessiveHalving):
    """Replaces the rounds of successive halving, and keeps its checks and escalation."""

    # An unbounded attack may need very many steps to leave no part at all.
    MIN_UNBOUNDED_PROGRESS = 0.5

    def __init__(self, context: AuditContext, config: AuditConfig) -> None:
        classifier = context.probe.classifier
        if (model := classifier.search_model) and model.margin_tolerance > MAX_MARGIN_TOLERANCE:
            model = replace(model, margin_tolerance=MAX_MARGIN_TOLERANCE)
            context.probe.set_classifier(replace(classifier, search_model=model))
        super().__init__(context, config)
        self._budget = get_graded_budget(config)
        if (
            self._budget is STANDARD_BUDGET
            and cast(GradedCriterion, self.probe.criterion).HAS_SEPARATE_SEARCH
        ):
            self._budget = JOINT_BUDGET

    def run_initial_steps(self) -> None:
        run_graded_pgd(self.context, "all_parts_pgd", self.context.make_unbroken_rows(), self._budget.steps)

    def run_rounds(self) -> None:
        self._run_repeats(~self.context.is_broken)
        if self._budget.max_repeat_count:
            self._run_targeted_steps()

    def repeat_refinement(self) -> SanityCheckResult:
        self._run_repeats(~self.context.is_broken)
        return self.check_final_round()

    def rerun_final_round(self, mask: Tensor) -> None:
        """Restart the images in `mask` from a random point."""
        self.context.run_count += 1
        rows = self.probe.make_rows(self.context.select_unbroken(mask), "restart", self.context.run_count)
        rows.start = self.probe.threat.corner(self.probe.x[rows.image_index], rows.key)
        run_graded_pgd(self.context, "all_parts_pgd", rows, self._budget.steps)

    def spend_remaining_budget(self) -> None:
        if get_graded_budget(self.context.config) is THOROUGH_BUDGET:
            for _ in range(2):
                self.rerun_final_round(~self.context.is_broken)

    def _run_repeats(self, is_pending: Tensor) -> None:
        image_count, gains = int(is_pending.sum()), torch.zeros_like(self.probe.best_score)
        for _ in range(self._budget.max_repeat_count):
            indices, before = self.context.select_unbroken(is_pending), self.ranking.compute_progress()
            start = self.probe.best_point[indices]
            rows = self.probe.make_rows(
                indices, start=start, step_scale=start.new_full((len(start),), REPEAT_STEP_SCALE)
            )
            steps = self._budget.steps // 2
            run_graded_pgd(self.context, "continued_pgd", rows, steps, REPEAT_INITIAL_PROGRESS)
            gains = self.ranking.compute_progress() - before
            is_pending = gains > self._budget.min_gain
        self.final_round_counts = (image_count, int((gains > MAX_FINAL_GAIN).sum()))

    def _run_targeted_steps(self) -> None:
        """Target each part's nearest wrong classes on a few images, and on all if that gains anything."""
        is_sampled = self.ranking.sample_unbroken(TARGETED_TRIAL_IMAGE_COUNT)
        before = self.ranking.compute_progress()
        self._target_each_rank(is_sampled)
        if (self.ranking.compute_progress() - before).max() > self._budget.min_gain / 10:
            self._target_each_rank(~is_sampled)

    def _target_each_rank(self, mask: Tensor) -> None:
        criterion = cast(GradedCriterion, self.probe.criterion)
        for rank in range(criterion.TARGET_RANK_COUNT):
            indices = self.context.select_unbroken(mask)
            targets = criterion.select(indices).select_part_targets(self.context.clean_logits[indices], rank)
            if targets is not None:
                rows = self.probe.make_rows(
                    indices, start=self.probe.best_point[indices], part_targets=targets
                )
                rows.step_scale = self.probe.x.new_full((len(rows),), TARGETED_STEP_SCALE)
                run_graded_pgd(self.context, "part_targets_pgd", rows, 1)
