"""Turning the diagnostics of all shards into checks. A result is reliable when no check has failed."""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from scipy.special import chdtrc
from torch import Tensor

from brittle.core.formatting import format_count
from brittle.core.statistics import compute_binomial_interval
from brittle.evaluation.audit.convergence_check import build_convergence_checks
from brittle.evaluation.audit.diagnostics import AuditDiagnostics, SanityCheckResult
from brittle.evaluation.audit.shard_result import SCORING_SAMPLE_COUNT
from brittle.schemas.audit import AuditSettings
from brittle.schemas.base import Check

# Normalized accuracy is 0 at chance and 1 at 100%. It is near chance below the first threshold, or below
# the second if the confidence interval includes chance.
MIN_NORMALIZED_ACCURACY, MIN_INSIGNIFICANT_ACCURACY = 0.1, 0.3
# The fraction of unbroken images whose verdict may rest on a weaker attack alone.
MAX_WEAK_FRACTION = 0.02
# Fewer successes of Square than this are attributed to chance.
MIN_SQUARE_SUCCESS_COUNT = 3
OVERESTIMATE_WARNING = "The true robust accuracy may be much lower."
NO_ESCALATION_HINTS = {
    "quick": "A quick audit does not escalate: use the standard effort.",
    "autoattack": "AutoAttack does not adapt to the model: use the standard effort, which does.",
}
# Stored names by check identifier.
CHECK_NAMES = {
    "clean_accuracy": "Clean accuracy is above chance",
    "determinism": "The model is deterministic",
    "usable_gradients": "Gradients are usable",
    "quantization": "Quantisation was attacked",
    "loss": "The attacked loss reflects the decision",
    "black_box": "Gradients beat blind search",
    "detector": "The detector was attacked too",
    "one_step": "Many steps beat one",
    "noise": "Gradients beat random noise",
    "transfer": "Gradients beat transfer",
    "radius": "Success grows with the radius",
    "unbounded": "An unbounded attack always wins",
    "more_steps": "More steps change little",
}
# For each sanity check, what a violation is.
VIOLATIONS = {
    "one_step": "one-step FGSM clearly outperformed 8-step PGD",
    "noise": "random noise clearly outperformed FGSM and PGD",
    "transfer": "transfer from a surrogate model succeeded where the gradient attacks had failed",
    "radius": "PGD at half the radius clearly outperformed the attacks at the full radius",
    "unbounded": "PGD failed with an unbounded perturbation",
    "more_steps": "only the longest PGD runs or Square from their best point succeeded",
}


def build_checks(diagnostics: AuditDiagnostics, settings: AuditSettings, class_count: int) -> list[Check]:
    """Return the checks that apply, given the `diagnostics` summed over all shards."""
    checks = [
        build_accuracy_check(
            diagnostics.correct_count, diagnostics.image_count, class_count, diagnostics.is_labelled
        ),
        _build_determinism_check(diagnostics, settings),
    ]
    if diagnostics.lacks_gradients:
        checks.append(_build_missing_gradient_check(diagnostics, settings))
    elif diagnostics.attacked_count:
        checks.append(_build_gradient_check(diagnostics, settings))
    if diagnostics.has_dequantized_copy or diagnostics.lacks_dequantized_copy:
        checks.append(_build_quantization_check(diagnostics))
    checks += _build_loss_checks(diagnostics, settings) + build_convergence_checks(diagnostics)
    if diagnostics.square_run_count:
        checks.append(_build_black_box_check(diagnostics, settings))
    if diagnostics.classifier_broken_count:
        checks.append(_build_detector_check(diagnostics, settings))
    if diagnostics.is_detector_ignored:
        checks.append(
            _build_check(
                "detector",
                "failed",
                f"AutoAttack's losses ignore the detector. {OVERESTIMATE_WARNING}",
                NO_ESCALATION_HINTS["autoattack"],
            )
        )
    return checks + [
        _build_sanity_check(diagnostics, results)
        for check_id in VIOLATIONS
        if (results := _sum_by_radius(diagnostics, check_id))
    ]


def _build_check(
    check_id: str, status: Literal["passed", "handled", "failed"], finding: str, action: str | None = None
) -> Check:
    return Check(id=check_id, name=CHECK_NAMES[check_id], status=status, finding=finding, action=action)


def build_accuracy_check(
    correct_count: int, image_count: int, class_count: float, is_labelled: bool
) -> Check:
    """Check that clean accuracy is above chance, which wrong labels or preprocessing would prevent."""
    if not is_labelled:
        return _build_check("clean_accuracy", "passed", "There are no labels, so this cannot be tested.")
    accuracy, chance = correct_count / image_count, 1 / class_count
    is_significant = compute_binomial_interval(correct_count, image_count)[0] > chance
    finding = f"Clean accuracy is {accuracy:.1%}, and chance is {chance:.1%}."
    if (accuracy - chance) / (1 - chance) >= (
        MIN_NORMALIZED_ACCURACY if is_significant else MIN_INSIGNIFICANT_ACCURACY
    ):
        return _build_check("clean_accuracy", "passed", finding)
    hint = (
        "The likely causes are a label order that differs from the model's outputs, and preprocessing that "
        "the model expects but does not get (mean and std, input range, channel order)."
    )
    return _build_check("clean_accuracy", "failed", f"{finding} That is near chance. {hint}")


def _build_determinism_check(diagnostics: AuditDiagnostics, settings: AuditSettings) -> Check:
    if not diagnostics.is_stochastic:
        return _build_check("determinism", "passed", "Repeated evaluations gave the same outputs.")
    finding = "Repeated evaluations of the same image give different outputs."
    if diagnostics.unbroken_count and (diagnostics.lacks_gradients or settings.effort == "autoattack"):
        action = NO_ESCALATION_HINTS.get(
            settings.effort,
            "Query attacks cannot distinguish progress from noise: pass a differentiable model.",
        )
        return _build_check("determinism", "failed", f"{finding} {OVERESTIMATE_WARNING}", action)
    action = f"The attacks used EOT, and each image was scored on {SCORING_SAMPLE_COUNT} fresh samples."
    return _build_check("determinism", "handled", finding, action)


def _build_gradient_check(diagnostics: AuditDiagnostics, settings: AuditSettings) -> Check:
    zero_count, unbroken_count = diagnostics.zero_gradient_count, diagnostics.unbroken_count
    findings, actions = [], []
    if approximations := sorted(set(diagnostics.gradient_approximations)):
        findings.append("The model's own gradient is missing or misleading.")
        actions.append(
            f"Gradient approximations were compared, and the best was used: {'; '.join(approximations)}."
        )
    if zero_count:
        findings.append(f"{zero_count:,} of {unbroken_count:,} unbroken images had no usable gradient.")
        actions.append(
            NO_ESCALATION_HINTS.get(
                settings.effort,
                "Finite differences cannot replace the gradient of a stochastic model."
                if diagnostics.is_stochastic
                else "They were attacked by finite differences, for as long as that made progress.",
            )
        )
    if not findings:
        return _build_check("usable_gradients", "passed", "No unbroken image had a zero or missing gradient.")
    finding, action = " ".join(findings), " ".join(actions)
    weak_count = zero_count if settings.effort in NO_ESCALATION_HINTS else _count_weakly_attacked(diagnostics)
    if weak_count > MAX_WEAK_FRACTION * unbroken_count:
        return _build_check("usable_gradients", "failed", f"{finding} {OVERESTIMATE_WARNING}", action)
    return _build_check("usable_gradients", "handled", finding, action)


def _count_weakly_attacked(diagnostics: AuditDiagnostics) -> int:
    """Return the number of unbroken images for which queries could not replace the gradient."""
    if diagnostics.lacks_scores or diagnostics.is_stochastic:
        return diagnostics.query_unbroken_count
    return max(diagnostics.coarse_tiling_count, diagnostics.constant_score_count)


def _build_missing_gradient_check(diagnostics: AuditDiagnostics, settings: AuditSettings) -> Check:
    access = "labels" if diagnostics.lacks_scores else "scores"
    attacks = "label-only attacks" if diagnostics.lacks_scores else "finite differences and Square"
    action = f"It was attacked by {attacks}, within {settings.queries:,} queries per image"
    action += ", and by transfer." if settings.surrogates else "."
    if (
        diagnostics.lacks_scores
        and diagnostics.unbroken_count
        and any(budget.norm == "l0" for budget in settings.budgets)
    ):
        finding = f"None of the label-only attacks is designed for the L0 norm. {OVERESTIMATE_WARNING}"
        return _build_check("usable_gradients", "failed", finding, action)
    if settings.access == access:
        return _build_check("usable_gradients", "passed", f"The threat model allows {access} only.", action)
    finding = f"The model gives no gradient, only {access}."
    is_sufficient = _count_weakly_attacked(diagnostics) <= MAX_WEAK_FRACTION * diagnostics.unbroken_count
    if is_sufficient and settings.effort != "quick":
        return _build_check("usable_gradients", "handled", finding, action)
    finding += (
        f" This query budget cannot match a white-box attacker. {OVERESTIMATE_WARNING} Pass a differentiable "
        f"version of the model, or set access to '{access}' if that is the threat model."
    )
    return _build_check("usable_gradients", "failed", finding, action)


def _build_quantization_check(diagnostics: AuditDiagnostics) -> Check:
    unbroken_count = diagnostics.unbroken_count
    if diagnostics.lacks_dequantized_copy:
        finding = "The model is quantised and has no dequantised copy, so it was attacked as a black box."
        if not unbroken_count:
            return _build_check("quantization", "handled", finding)
        action = "Pass the float model as a surrogate, or export another quantised form."
        return _build_check("quantization", "failed", f"{finding} {OVERESTIMATE_WARNING}", action)
    finding = "The model is quantised, so it has no gradient, and rounding adds noise to its margins."
    action = (
        "A dequantised copy was searched, and then the real runtime near the decision boundary, which broke "
        f"{diagnostics.rounding_success_count:,} more. The runtime verified every example."
    )
    counts = {
        "unbroken images are misclassified by the copy only": diagnostics.copy_only_success_count,
        "images were broken only in the last round on the runtime": diagnostics.late_rounding_success_count,
    }
    max_count = max(2 * int(unbroken_count > 2), MAX_WEAK_FRACTION * unbroken_count)
    doubts = [f"{count:,} {description}." for description, count in counts.items() if count > max_count]
    if doubts and unbroken_count:
        return _build_check(
            "quantization", "failed", " ".join([finding, *doubts, OVERESTIMATE_WARNING]), action
        )
    return _build_check("quantization", "handled", finding, action)


def _build_loss_checks(diagnostics: AuditDiagnostics, settings: AuditSettings) -> list[Check]:
    """Check that the attacks followed a loss that decides the prediction. Omitted without any symptom."""
    unbroken_count, losses = diagnostics.unbroken_count, sorted(set(diagnostics.selected_losses))
    symptoms = {
        "The model runs a backward pass inside its forward pass.": diagnostics.has_backward_pass,
        "The model applies some layers repeatedly.": diagnostics.has_repeated_layers,
        "The model has internal class scores that differ from its output.": losses
        and not diagnostics.has_backward_pass,
    }
    counts = {
        "unbroken images have margins that cluster just above zero": diagnostics.clustered_margin_count,
        "unbroken images are misclassified by the attacked scores": diagnostics.transfer_failure_count,
        "examples are classified correctly by the attacked scores": diagnostics.unexplained_example_count,
        "images were broken only by a loss other than the best": diagnostics.other_loss_success_count,
        "unbroken images have no accurate gradient through the loop": diagnostics.undifferentiated_count,
        "images that the detector protects were attacked through the output margin only": (
            diagnostics.detector_unbroken_count
            * (diagnostics.is_output_margin_replaced or diagnostics.has_backward_pass)
        ),
    }
    # One image is within the error of any attack, unless it is the only unbroken one.
    max_count = max(int(unbroken_count > 1), MAX_WEAK_FRACTION * unbroken_count)
    doubts = [f"{count:,} {description}." for description, count in counts.items() if count > max_count]
    if diagnostics.has_discontinuous_margin:
        doubts.append("The margin jumps at the decision boundary, so it does not measure the distance to it.")
    if diagnostics.has_piecewise_constant_margin:
        doubts.append("The scores are piecewise constant, so finite differences cannot replace a gradient.")
    action = "No internal class scores were found, so only the output was attacked."
    if losses:
        action = f"Losses were compared on the real model. The best was the margin of {'; '.join(losses)}."
    if diagnostics.has_ignored_scores and settings.effort == "autoattack":
        doubts.append("AutoAttack's losses use only the output, whose margin may mislead.")
        action = NO_ESCALATION_HINTS["autoattack"]
    elif diagnostics.has_ignored_scores:
        doubts.append("The model has internal class scores, but only its output was attacked.")
        action = "Internal scores are attacked only in a top-1 audit, so write an attack on them."
    findings = [symptom for symptom, is_present in symptoms.items() if is_present]
    if doubts and unbroken_count:
        return [_build_check("loss", "failed", " ".join([*findings, *doubts, OVERESTIMATE_WARNING]), action)]
    return [_build_check("loss", "handled", " ".join(findings), action)] if findings else []


def _build_black_box_check(diagnostics: AuditDiagnostics, settings: AuditSettings) -> Check:
    run_count, unbroken_count = diagnostics.square_run_count, diagnostics.unbroken_count
    success_count, outperformed_count = (
        diagnostics.square_success_count,
        diagnostics.square_outperformed_count,
    )
    prefix = f"In {run_count:,} runs on images that the gradient attacks left unbroken, Square"
    if not outperformed_count:
        return _build_check("black_box", "passed", f"{prefix} never outperformed them.")
    finding = f"{prefix} outperformed them in {outperformed_count:,} and broke {success_count:,}."
    is_masked = (
        (
            success_count >= MIN_SQUARE_SUCCESS_COUNT
            and success_count > MAX_WEAK_FRACTION * (unbroken_count + success_count)
        )
        or (outperformed_count >= MIN_SQUARE_SUCCESS_COUNT and 2 * outperformed_count > run_count)
        or (settings.effort == "quick" and success_count)
    )
    action = NO_ESCALATION_HINTS.get(
        settings.effort,
        "BPDA and EOT were compared, and Square was extended until it broke no further image.",
    )
    if unbroken_count and is_masked:
        finding += f" The model masks its gradients. {OVERESTIMATE_WARNING}"
        return _build_check("black_box", "failed", finding, action)
    return _build_check("black_box", "handled", finding, action)


def _build_detector_check(diagnostics: AuditDiagnostics, settings: AuditSettings) -> Check:
    protected_count, zero_count = (
        diagnostics.detector_unbroken_count,
        diagnostics.detector_zero_gradient_count,
    )
    finding = (
        f"The classifier alone was broken on {diagnostics.classifier_broken_count:,} images, "
        f"and the detector kept {protected_count:,} of them unbroken."
    )
    action = "They were attacked by joint PGD, Orthogonal PGD and logit matching."
    if zero_count > MAX_WEAK_FRACTION * diagnostics.unbroken_count or (
        protected_count and settings.effort == "quick"
    ):
        reason = (
            f"Its gradient was zero on {zero_count:,}."
            if zero_count
            else "A quick audit attacks it only briefly."
        )
        return _build_check("detector", "failed", f"{finding} {reason} {OVERESTIMATE_WARNING}", action)
    return _build_check("detector", "handled", finding, action)


def _sum_by_radius(diagnostics: AuditDiagnostics, check_id: str) -> list[SanityCheckResult]:
    """Sum a check over shards. Radii stay separate, so that a pass cannot hide a failure at another."""
    totals: dict[tuple[str, float], SanityCheckResult] = {}
    for result in (result for result in diagnostics.check_results if result.check_id == check_id):
        if total := totals.get((result.norm, result.eps)):
            result = replace(
                total,
                tested_count=total.tested_count + result.tested_count,
                violation_count=total.violation_count + result.violation_count,
            )
        totals[result.norm, result.eps] = result
    return [total for total in totals.values() if total.tested_count]


def _build_sanity_check(diagnostics: AuditDiagnostics, results: list[SanityCheckResult]) -> Check:
    """Report the worst of one check's `results`, which has one entry per norm and radius."""
    worst = max(results, key=lambda result: (result.is_failed, result.violation_count / result.tested_count))
    check_id, finding = (
        worst.check_id,
        f"It passed on the {format_count(worst.tested_count, 'image')} tested.",
    )
    if worst.violation_count:
        finding = (
            f"On {worst.violation_count:,} of {worst.tested_count:,} images tested, {VIOLATIONS[check_id]}."
        )
    was_escalated = check_id in diagnostics.initially_failed_checks
    action = (
        "The attacks were extended, and the check was repeated."
        if check_id == "more_steps"
        else "BPDA and EOT were tried, the attacks were rerun, and the check was repeated."
    )
    if diagnostics.unbroken_count and worst.is_failed:
        action = action if was_escalated else "The images that it broke count as broken."
        return _build_check(check_id, "failed", f"{finding} {OVERESTIMATE_WARNING}", action)
    if was_escalated:
        repeat = f"That recurred on {worst.violation_count:,} of {format_count(worst.tested_count, 'image')}."
        return _build_check(check_id, "handled", f"At first, {VIOLATIONS[check_id]}. {repeat}", action)
    return _build_check(check_id, "passed", finding)


RESUME_HINT = "Repeat the run with the same output directory to continue, or allow more time."
# The probability that shuffled data is taken for sorted data.
SIGNIFICANCE_LEVEL = 1e-4


def check_partial_run(labels: Tensor | None, rows: list[int], awaits_second_pass: bool = False) -> Check:
    """`labels` covers the whole data set, and `rows` indexes its finished images."""
    make_check = partial(Check, id="time_limit", name="Time limit")
    if not rows:
        finding = "Time ran out before the first shard was finished."
        return make_check(status="failed", finding=finding, action=RESUME_HINT)
    if awaits_second_pass:
        finding = "The gradients look masked, and time ran out before the adaptive attacks had run."
        return make_check(status="failed", finding=finding, action=RESUME_HINT)
    if labels is None:
        finding = "Without labels there is no telling whether the finished images are typical of the rest."
        return make_check(status="handled", finding=finding, action="Only they are reported.")
    if _is_skewed(labels[rows], labels):
        finding = "The data is ordered by class, so the images finished in time are not typical of it."
        return make_check(
            status="failed", finding=finding, action=f"{RESUME_HINT} For a fair sample use --limit."
        )
    return make_check(status="passed", finding="The finished images have the data's mix of classes.")


def _is_skewed(sample: Tensor, labels: Tensor) -> bool:
    """Pearson's test of whether `sample` was drawn at random, without replacement, from `labels`."""
    totals, fraction = labels.bincount(), len(sample) / len(labels)
    present = totals > 0
    counts, expected = sample.bincount(minlength=len(totals))[present], totals[present].double() * fraction
    statistic = torch.sum((counts - expected) ** 2 / expected) / (1 - fraction)
    return len(counts) > 1 and chdtrc(len(counts) - 1, statistic.item()) < SIGNIFICANCE_LEVEL
