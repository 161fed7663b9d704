"""The sentences and metrics of an audit's summary. A comparison stores some of them too."""

import operator

from brittle.core.formatting import (
    format_count,
    format_list,
    format_norm,
    format_percent,
    format_radii,
    truncate_name,
)
from brittle.evaluation.audit.config import AUDIT_CONFIGS
from brittle.report import summaries
from brittle.report.blocks import Metric, MetricCards
from brittle.report.tasks import build_task_page
from brittle.schemas.audit import AuditRecord, AuditSettings
from brittle.schemas.base import Interval
from brittle.schemas.dense_tasks import GradedFigures

# By `UntriedAttack.id`.
UNTRIED_NAMES = {
    "long_pgd": "long PGD",
    "square_refinement": "Square from the best point",
    "square": "Square from a random start",
    "finite_differences": "finite differences",
}


def format_headline(record: AuditRecord) -> str:
    """State the result in one sentence, which contains no accuracy if the audit is not reliable."""
    name, settings = truncate_name(record.model.name), record.settings
    if not record.images:
        return f"The audit of {name} stopped before it finished any image."
    if not record.reliable:
        return f"This audit is not reliable: it does not show how robust {name} is."
    images = format_count(record.images, "image")
    clean = format_percent(record.get_figures().clean_accuracy, record.images)
    task_page = build_task_page(record)
    rank = f" in its top {settings.top_k}" * (settings.top_k > 1)
    if not (record.clean_accuracy or task_page):
        return f"{name} is correct{rank} on none of {images}, so there was nothing to attack."
    if not _has_positive_radius(settings) and not record.data.labelled:
        return f"The accuracy of {name} on {images} without labels is unknown, and nothing was attacked."
    if not _has_positive_radius(settings):
        return f"{name} is correct{rank} on {clean} of {images}. At a radius of 0, nothing was attacked."
    threat = f"an attacker may perturb each by {summaries.format_max_radii(settings.budgets)}"
    if settings.scale:
        threat += f", {settings.scale.description}"
    if settings.target is not None:
        target = settings.target
        threat += " to have it classified as " + (
            f"“{summaries.format_class(record.model, target)}”"
            if isinstance(target, int)
            else "its own target class"
        )
    if record.access != "gradients":
        threat += f", seeing only its {record.access}"
    if settings.adaptation_batch_size:
        threat += f", in a batch with {format_count(settings.adaptation_batch_size - 1, 'clean image')}"
    if task_page:
        return f"{'On average, ' * bool(record.draws)}{task_page.finding} when {threat}."
    if record.draws:
        name = f"On average, {name}"
    robust = _format_robust_range(record)
    if not record.data.labelled:
        return f"{name} keeps its prediction{rank} on {robust} of {images} when {threat}."
    return f"{name} is correct{rank} on {clean} of {images}, and on {robust} when {threat}."


def build_metric_cards(record: AuditRecord) -> MetricCards:
    """Build clean, certified and worst-case robust accuracy, with a breakdown if there are several radii."""

    def build_robust_metric(label: str, accuracy: float, interval: Interval) -> Metric:
        if not _has_positive_radius(record.settings) and not record.data.labelled:
            return summaries.build_clean_metric(record.data, accuracy, interval, record.images, label)
        metric = summaries.build_rate_metric(label, accuracy, interval, record.images)
        return summaries.mask_unreliable(metric, record.reliable)

    if not record.images:
        return MetricCards(
            [Metric(f"{kind} accuracy", None, "No image was finished") for kind in ("Clean", "Robust")]
        )
    if task_page := build_task_page(record):
        return task_page.metrics
    count, figures = record.images, record.get_figures()
    metrics = [
        summaries.build_clean_metric(record.data, figures.clean_accuracy, figures.clean_interval, count)
    ]
    if proofs := record.proofs:
        accuracy, interval = proofs.certified_accuracy, proofs.certified_interval
        metrics.append(
            summaries.build_rate_metric(
                "Certified accuracy" if record.data.labelled else "Predictions certified",
                accuracy,
                interval,
                count,
            )
        )
    name = "Robust accuracy" if record.data.labelled else "Predictions kept"
    metrics.append(build_robust_metric(name, figures.robust_accuracy, figures.robust_interval))
    breakdown = [
        build_robust_metric(
            f"{format_norm(result.norm)} {format_radii(result.norm, [point.eps])}",
            point.robust_accuracy,
            point.interval,
        )
        for result in record.norms
        for point in result.curve
    ]
    return MetricCards(metrics, breakdown if len(breakdown) > 1 else [])


def describe_threat_model(record: AuditRecord) -> list[tuple[str, str]]:
    settings, access = record.settings, summaries.ACCESS_DESCRIPTIONS[record.access]
    if record.access != "gradients":
        access += f", with {format_count(settings.queries, 'query', 'queries')} for each image and radius"
    if settings.surrogates:
        access += f"; it has {format_count(len(settings.surrogates), 'surrogate model')} for transfer attacks"
    goal = summaries.format_goal(record.model, record.data, settings.target)
    if task_page := build_task_page(record):
        goal = task_page.goal
    elif settings.top_k > 1:
        goal = (
            f"The {'label' if record.data.labelled else 'clean prediction'} outside the top {settings.top_k}"
        )
    budget = summaries.format_budgets(settings.budgets, settings.eight_bit)
    if record.false_positive_rate is not None:
        goal += ", without being rejected by the detector"
    return [
        ("Access", access),
        ("Budget", f"{budget}, {settings.scale.description}" if settings.scale else budget),
        ("Goal", goal),
        *_describe_batch(settings),
        ("Attacks", format_attacks(record)),
    ]


def _describe_batch(settings: AuditSettings) -> list[tuple[str, str]]:
    if not (size := settings.adaptation_batch_size):
        return []
    others = format_count(size - 1, "fixed clean image")
    return [("Batch", f"{size:,} images: the attacked one and {others}, evenly spaced over the data")]


def format_untried(record: AuditRecord) -> str | None:
    """List the attacks that the allocation did not run on some unbroken images."""
    if isinstance(record.task, GradedFigures):
        # Every image gets the main attack, and the other stages are not part of it.
        return None
    accuracies = [point.robust_accuracy for norm in record.norms for point in norm.curve]
    if not (record.untried and any(accuracies)):
        return None
    parts = [f"{UNTRIED_NAMES.get(each.id, each.id)} on {each.images:,}" for each in record.untried]
    # The headline is the worst case, so it can be 0% although these images exist.
    scope = "the unbroken images" if len(accuracies) == 1 else "the images that are unbroken at some radius"
    per_norm = ", counted once for each norm" * (len(record.norms) > 1)
    return f"Of {scope}{per_norm}, the search skipped {format_list(parts)}"


def format_attacks(record: AuditRecord) -> str:
    """Name the attacks that the effort and the access select."""
    settings = record.settings
    if not _has_positive_radius(settings):
        return "None, as a radius of 0 allows no perturbation"
    if settings.effort == "autoattack":
        return "The published AutoAttack ensemble, which never adapts: APGD-CE, APGD-T, FAB-T and Square"
    text = (
        _format_gradient_attacks(settings) if record.access == "gradients" else _format_query_attacks(record)
    )
    if record.access == "gradients" and isinstance(record.task, GradedFigures):
        text = "PGD on all pixels or objects of each image, then on mIoU or mAP"
    if any(stage.id == "guided_search" for stage in record.stages):
        text = f"transfer and a search guided by the surrogates; {text}"
    elif settings.surrogates:
        text += "; transfer from the surrogates"
    if record.access == "gradients" and record.false_positive_rate is not None:
        text += "; joint attacks on the detector"
    return f"{settings.effort.capitalize()} effort: {text}"


def format_reliability(record: AuditRecord) -> str:
    statuses, total = [check.status for check in record.checks], format_count(len(record.checks), "check")
    if not record.reliable:
        return f"Not reliable: {statuses.count('failed')} of {total} failed"
    if "handled" in statuses:
        return f"Reliable: {statuses.count('handled')} of {total} found a problem, which the audit handled"
    return f"Reliable: {len(statuses)} of {total} passed"


def format_detector(record: AuditRecord) -> str | None:
    if record.false_positive_rate is None or not record.images:
        return None
    rate = format_percent(record.false_positive_rate, record.images)
    return f"False-positive rate {rate}. A clean image that it rejects counts as neither correct nor robust"


def list_caveats(record: AuditRecord) -> list[str]:
    """List the caveats of the settings, which apply to every comparable audit too."""
    settings, caveats = record.settings, []
    if not record.data.labelled:
        caveats.append(summaries.UNLABELLED_NOTE)
    if settings.target is not None:
        text = "Only attacks that reach the target count, so an untargeted audit may give a lower accuracy."
        labels, target = record.per_image.label, settings.target
        targets = target if isinstance(target, list) else [target] * len(labels)
        if exempt_count := sum(map(operator.eq, labels, targets)):
            text += (
                f" The target is already the label of {format_count(exempt_count, 'image')}: "
                "such images cannot be attacked, and count as robust if they are classified correctly."
            )
        caveats.append(text)
    if settings.eight_bit:
        caveats.append("Only perturbations on the 8-bit grid were allowed. Finer ones may break more images.")
    if record.access != "gradients":
        caveats.append(
            f"These results apply to an attacker who sees only {record.access}. "
            "One with more queries, or with a copy of the model, may break many more images."
        )
    if settings.adaptation_batch_size:
        caveats.append(
            "The model adapts to its batch. With another batch size, or an attacker who also controls the "
            "other images of the batch, its accuracy may be much lower."
        )
    if settings.effort == "quick":
        caveats.append("Quick effort gives a rough estimate. Standard effort may break more images.")
    return caveats


def _has_positive_radius(settings: AuditSettings) -> bool:
    return any(budget.eps[-1] for budget in settings.budgets)


def _format_robust_range(record: AuditRecord) -> str:
    if not record.robust_accuracy:
        return "none"
    upper = format_percent(record.robust_accuracy, record.images)
    if not record.proofs:
        return f"at most {upper}"
    if record.proofs.certified == record.robust:
        return f"exactly {upper}"
    return f"between {format_percent(record.proofs.certified_accuracy, record.images)} and {upper}"


def _format_gradient_attacks(settings: AuditSettings) -> str:
    config = AUDIT_CONFIGS[settings.effort]
    step_counts = format_list([str(search_round.steps) for search_round in config.rounds])
    restarts = ", with restarts" if config.rounds[-1].restarts else ""
    escalation = "escalated at signs of masking" if config.escalates else "no escalation"
    return (
        f"PGD ({config.initial_steps} steps) and targeted PGD ({step_counts} steps{restarts}) "
        f"on the margin loss, then Square; {escalation}"
    )


def _format_query_attacks(record: AuditRecord) -> str:
    settings, text = record.settings, "finite differences, then Square"
    if record.access == "labels":
        text = format_list(
            sorted(
                {
                    "RayS" if each.norm == "linf" else "the label-only boundary attack"
                    for each in settings.budgets
                }
            )
        )
    query_count = settings.queries // AUDIT_CONFIGS[settings.effort].query_divisor
    return text if query_count == settings.queries else f"{text}, with only {query_count:,} of those queries"
