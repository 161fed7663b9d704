"""Estimates with 95% intervals, from values of shape (images,) or (seeds, images)."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.special import bdtr, stdtr, stdtrit
from torch import Tensor

from brittle.core.statistics import compute_binomial_interval
from brittle.schemas.study import Estimate

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 1000
UNDEFINED = Estimate(value=None)


def estimate_fraction(hits: Tensor, comparisons: int = 1) -> Estimate:
    """Estimate the mean of `hits` with an exact interval, widened for the variance between seeds.

    For the largest of several `comparisons`, Bonferroni's correction widens the interval.
    """
    if not hits.numel():
        return UNDEFINED
    value, image_count = float(hits.float().mean()), hits.shape[-1]
    low, high = compute_binomial_interval(
        value * image_count, image_count, 1 - SIGNIFICANCE_LEVEL / comparisons
    )
    if hits.ndim > 1:
        _, (seed_low, seed_high), _ = _run_t_test(hits, comparisons)
        low, high = max(0, min(low, seed_low)), min(1, max(high, seed_high))
    return Estimate(value=value, interval=(low, high), unit="share")


def estimate_difference(first: Tensor, second: Tensor, comparisons: int = 1) -> Estimate:
    """Estimate the paired difference between two fractions of the same images.

    For the best of several `comparisons`, Bonferroni's correction widens the interval and the p-value.
    """
    # One pseudo-observation of disagreement (Agresti and Min, 2005) avoids an interval of zero width.
    value, bounds, p_value = _run_t_test(first.float() - second.float(), comparisons, added_squares=1.0)
    return Estimate(
        value=value, interval=(max(-1, bounds[0]), min(1, bounds[1])), unit="points", p_value=p_value
    )


def estimate_mean(values: Tensor) -> Estimate:
    if len(values) < 2:
        return Estimate(value=float(values[0])) if len(values) else UNDEFINED
    value, bounds, _ = _run_t_test(values)
    return Estimate(value=value, interval=bounds)


def estimate_mean_fraction(hits: Tensor) -> Estimate:
    """Estimate the mean of `hits`, whose rows are fixed conditions on the same images."""
    if not hits.numel():
        return UNDEFINED
    value, (low, high), _ = _run_t_test(hits.float().mean(0))
    return Estimate(value=value, interval=(max(0, low), min(1, high)), unit="share")


def estimate_median(values: Tensor) -> Estimate:
    """Estimate the median with a distribution-free interval. `values` may be infinite."""
    ordered, count = values.sort().values.tolist(), len(values)
    if not count or math.isinf(value := ordered[(count - 1) // 2]):
        return UNDEFINED
    tail_count = int((bdtr(np.arange(count), count, 0.5) <= SIGNIFICANCE_LEVEL / 2).sum())
    has_interval = tail_count and math.isfinite(ordered[-tail_count])
    return Estimate(
        value=value, interval=(ordered[tail_count - 1], ordered[-tail_count]) if has_interval else None
    )


def bootstrap_statistic(
    statistic: Callable[[Tensor], Tensor], values: Tensor, comparisons: int = 1
) -> Estimate:
    """Estimate a function of the column means of `values`, with a bootstrap interval over its rows.

    `statistic` maps means of shape (resamples, columns) to shape (resamples,).
    """
    values, count = values.cpu().double(), len(values)
    if not count or not (value := statistic(values.mean(0, keepdim=True))[0]).isfinite():
        return UNDEFINED
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT) / count
    tail = SIGNIFICANCE_LEVEL / comparisons / 2
    bounds = statistic(torch.from_numpy(weights) @ values).quantile(values.new_tensor([tail, 1 - tail]))
    has_interval = count > 1 and bounds.isfinite().all()
    return Estimate(value=float(value), interval=tuple(bounds.tolist()) if has_interval else None)


def estimate_ratio(numerator: Tensor, denominator: Tensor) -> Estimate:
    """Estimate the ratio of the means of paired values."""
    return bootstrap_statistic(
        lambda means: means[:, 0] / means[:, 1], torch.stack([numerator.float(), denominator.float()], 1)
    )


def describe_effect(change: Estimate, metric: str) -> str:
    """Word a paired difference in `metric`, with a direction only if its interval excludes zero."""
    verb = {1: "raises", 0: "does not measurably change", -1: "lowers"}[change.compare_to()]
    return f"{verb} {metric}: {change}"


def format_baseline_warning(gain: Estimate, is_robust: Tensor, labels: Tensor) -> str:
    """Return a warning if a gain in robust accuracy does not beat a constant classifier, or else ""."""
    baseline = int(labels.bincount().max()) / len(labels)
    is_trivial = gain.compare_to() > 0 >= estimate_fraction(is_robust).compare_to(baseline)
    return (
        f" That does not measurably beat the {baseline:.1%} of always predicting the majority class."
        * is_trivial
    )


def _run_t_test(
    values: Tensor, comparisons: int = 1, added_squares: float = 0.0
) -> tuple[float, tuple[float, float], float]:
    """Return the mean, its interval and the p-value against zero, with seeds and images as random effects.

    The two variances of the mean are added. The degrees of freedom are Satterthwaite's, which are too
    optimistic when two or three seeds happen to agree.
    """
    table = torch.atleast_2d(values).cpu().double()
    mean, components = float(table.mean()), []
    for means, added in ((table.mean(0), added_squares), (table.mean(1), 0.0)):
        if (dof := len(means) - 1) > 0:
            components.append(((float((means - mean).square().sum()) + added) / dof / len(means), dof))
    if not (variance := sum(component for component, _ in components)):
        return mean, (mean, mean), float(not mean)
    total_dof = variance**2 / sum(component**2 / dof for component, dof in components)
    half_width = float(stdtrit(total_dof, 1 - SIGNIFICANCE_LEVEL / comparisons / 2)) * math.sqrt(variance)
    p_value = 2 * comparisons * float(stdtr(total_dof, -abs(mean) / math.sqrt(variance)))
    return mean, (mean - half_width, mean + half_width), min(1.0, p_value)
