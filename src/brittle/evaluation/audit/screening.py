"""One targeted step for each candidate whose clean margin the measured gains could close."""

import math

from torch import Tensor

from brittle.attacks.gradient.smoothed_pgd import SmoothedPGD
from brittle.core import draws
from brittle.evaluation.audit.config import ScreeningConfig
from brittle.evaluation.audit.ranking import CandidateRanking, select_lowest


def screen_candidates(
    ranking: CandidateRanking, config: ScreeningConfig, smoothing: float, has_suspect_gradient: Tensor
) -> None:
    """Run targeted FGSM on the candidates with a small required gain ratio, and on a random sample.

    A candidate's required ratio is its clean margin divided by its image's gain in the initial steps. The
    limit on that ratio rises for as long as screened candidates achieve a ratio near it.
    """
    context, probe = ranking.context, ranking.probe
    if not context.count_unbroken():
        return
    # A small gain often only means that the nearest candidate resembles the true class.
    gains = ranking.compute_gains().clamp(min=ranking.min_scale)
    required_ratios = ranking.clean_candidate_margins / gains[:, None]
    pending = ranking.select_nearest_candidates(config.max_candidate_count)
    # The initial steps have attacked the nearest candidate already, unless they began with another one.
    clean_margins = ranking.clean_candidate_margins
    was_nearest = clean_margins == clean_margins.amin(1, keepdim=True)
    pending &= ~(ranking.select_nearest_candidates(1) & was_nearest)
    priorities = draws.sample_uniform(draws.derive(probe.keys, "screening"), pending.shape[1])
    selected = select_lowest(priorities.masked_fill(~pending, math.inf), config.sample_count)
    selected |= pending & ((required_ratios < config.initial_ratio) | has_suspect_gradient[:, None])
    is_distant = pending & (required_ratios >= config.initial_ratio)
    while selected.any():
        state = ranking.build_state(selected, "screening")
        state.smoothing = probe.x.new_full((len(state), 2), smoothing)
        context.run_attack("class_screening", SmoothedPGD(1), state)
        pending &= ~(selected | context.is_broken[:, None])
        progress = ranking.compute_candidate_progress()
        is_evidence = selected & (progress > config.min_progress) & ~has_suspect_gradient[:, None]
        achieved_ratio = (required_ratios * progress).where(is_evidence, 0.0).max()
        selected = pending & (required_ratios < config.ratio_multiplier * achieved_ratio)
        # A few images are far more sensitive to distant classes than to the nearest. A sample misses them.
        selected |= pending & (is_distant & (progress > config.min_distant_progress)).any(1, keepdim=True)
