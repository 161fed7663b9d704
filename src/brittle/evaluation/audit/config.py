"""The tuning constants of the audit's search, for each effort. docs/audit.md explains the stages.

A candidate is an (image, target class) pair. Its normalized margin is the fraction of its clean logit margin
that remains, and a gain is a reduction of that. This module must not import PyTorch: reports read it.
"""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SearchRound:
    """One round of targeted PGD in successive halving."""

    stage_id: str
    steps: int
    # The first wave takes the candidates whose margin is below the previous round's `max_gain`: at most
    # `fraction` per unbroken image, and at least `min_count`, from which the round's own gains are measured.
    fraction: float
    min_count: int
    # The round's `max_gain` is this multiple of its large gains. Later waves add the margins below it.
    gain_multiplier: float
    # The round ends after this multiple of the first wave's limit has run without a success.
    max_failure_multiplier: int
    # Runs per candidate from random points on the ball's boundary. 0 means one run from the clean image.
    restarts: int = 0
    # Caps `min_count` at this many candidates per unbroken image.
    max_sample_fraction: float = 3
    # Only this many candidates of an image take part, those with the smallest margins. None means all.
    max_rank: int | None = None
    # A "large gain" is this quantile of the round's gains. A cheap run is worth a smaller chance of success.
    gain_quantile: float = 0.95


@dataclass(frozen=True)
class ScreeningConfig:
    """Which candidates get one targeted step. A gain ratio is a multiple of an image's initial gain."""

    # Per image, in ascending order of remaining margin. AutoAttack targets nine.
    max_candidate_count: int = 12
    # Candidates that require a smaller gain ratio are always screened.
    initial_ratio: float = 2.0
    # The number of other candidates that are sampled at random. It covers all those of ten images.
    sample_count: int = 80
    # The limit then becomes this multiple of the largest ratio that closed `min_progress` of a margin.
    ratio_multiplier: float = 1.3
    min_progress: float = 0.6
    # An image is screened in full once any step closes this much of a margin beyond `initial_ratio`.
    min_distant_progress: float = 0.5


@dataclass(frozen=True)
class BlackBoxCheckConfig:
    """Square on the unbroken images with the smallest margins, and on a random sample of the same size."""

    queries: int
    # The number of images: this fraction of the unbroken ones, but at least `min_count`.
    fraction: float
    min_count: int
    # Parallel queries per image at the first level, which has too few images to fill a batch.
    width: int = 1
    # A trial with this many queries comes first. Only the images on which it reaches `min_trial_ratio` of
    # the gradient attacks' progress get `queries`.
    trial_queries: int = 18
    min_trial_ratio: float = 0.5
    # The first escalation multiplies the queries by this.
    query_growth: int = 7
    # The second gives this many images a full-length run, and doubles that number while it succeeds.
    full_run_count: int = 3


@dataclass(frozen=True)
class LocalSearchBudget:
    """The limits of `allocate_runs` for one attack that starts from the best points."""

    initial_image_count: int
    max_images_per_step: int
    # The search stops after this many consecutive runs without a success.
    max_failed_runs: int
    # Per image.
    max_runs: int
    # An image gets a run while its margin is below this multiple of the mean gain per run.
    gain_multiplier: float = 3.0


@dataclass(frozen=True)
class AuditConfig:
    """The defaults are those of `effort="standard"`."""

    # Calibration of the search model uses about this many pixel values, within this range of image counts.
    calibration_value_count: int = 2**16
    calibration_image_range: tuple[int, int] = (2, 12)

    # Gradient selection. For each (step as a fraction of the radius, ratio), a usable gradient achieves at
    # least that ratio of its predicted gain, on at least `min_linear_fraction` of the calibration sample.
    min_gain_ratios: tuple[tuple[float, float], ...] = ((0.1, 0.6), (1.0, 0.1))
    min_linear_fraction: float = 0.6
    gradient_trial_image_count: int = 16
    gradient_trial_steps: int = 6
    # The neighbourhood sizes and sample counts tried for EOT over neighbouring points.
    jitters: tuple[float, ...] = (0.15, 0.5)
    jitter_pass_counts: tuple[int, ...] = (4, 16)
    # A strategy must make this multiple of the progress of the earlier ones, which are simpler or cheaper.
    min_improvement_ratio: float = 1.03
    # Its value where a pixel's expected curve competes, whose exact slope gains less than a trial's noise.
    min_ratio_over_curve: float = 1.1
    # The second-best strategy is also run in full if it makes this fraction of the best one's progress.
    second_best_ratio: float = 0.85

    # Initial steps.
    warm_start_steps: int = 2
    initial_steps: int = 3
    # A gradient is suspect when its predicted and actual gains differ by more than this factor.
    max_gain_mismatch: float = 8
    # The first round's `max_gain` starts at this quantile of the difference between the two, since one step
    # is nearly optimal where the model is nearly linear.
    mismatch_quantile: float = 0.9
    default_smoothing: float = 1.0
    # A later group of values is tried only if the largest value so far is the best, by this much progress.
    min_smoothing_gain: float = 0.01
    smoothing_groups: tuple[tuple[float, ...], ...] = ((0.9, 0.4, 2.0), (4.5, 10.0))
    smoothing_trial_image_count: int = 8
    smoothing_trial_steps: int = 4
    screening: ScreeningConfig = ScreeningConfig()

    # Successive halving.
    rounds: tuple[SearchRound, ...] = (
        SearchRound("short_pgd", 6, 0.8, 16, 1.5, 2, max_rank=4, gain_quantile=0.99),
        SearchRound("medium_pgd", 16, 0.2, 12, 2, 2, restarts=1, max_sample_fraction=1, max_rank=2),
        SearchRound("long_pgd", 20, 0.14, 4, 1, 2, restarts=4, max_sample_fraction=0.2, max_rank=2),
    )
    # However few images are unbroken, a wave may hold this many candidates with a margin below `max_gain`.
    min_wave_limit: int = 12
    # The last round repeats until this many consecutive repeats have had no success.
    max_failed_repeats: int = 2
    # Margins below this get twice as many, since any start may close them and few images have one.
    boundary_margin: float = 0.002
    # Randomly sampled images in the early rounds, which expose a ranking that overlooks vulnerable images.
    random_image_count: int = 4
    # A success only shows that the gain was at least the margin. It is estimated as this multiple of it.
    success_gain_multiplier: float = 1.5
    # If this fraction of a wave succeeds, its gains are too censored to end the round, and the previous
    # round's `max_gain` still applies.
    censored_success_fraction: float = 0.2
    # Gains that fell from one round to the next fall further. So the `max_gain` that a round with several
    # restarts inherits is multiplied by this multiple of their ratio, limited to the range from 0.5 to 1.
    gain_decay_multiplier: float = 4.0
    # The smallest `max_gain`: runs on the same candidate differ by this much even on a nearly linear model.
    min_gain: float = 0.008
    # Its value with an approximate gradient, whose small gains do not show that the margin is out of reach.
    approximate_min_gain: float = 0.15
    # Whether Square from the best point follows every repeat of the last round.
    refines_repeats: bool = False
    # The `min_count` of a round with several restarts covers margins up to this multiple of the previous
    # round's `max_gain`, but always the smallest.
    restart_gain_multiplier: float = 2.0
    # A restart multiplies or divides the selected smoothing by up to this factor.
    smoothing_spread: float = 2.5
    # A restart from the best point resamples this fraction of the cells of a square grid of this size.
    resample_fraction: float = 0.3
    resample_grid_size: int = 5
    # Further repeats of the last round run until the total cost reaches this many passes per unbroken image.
    passes_per_unbroken_image: int = 0
    # Their cycle of (steps, candidates per unbroken image): most runs go to the smallest margins, but every
    # image is revisited.
    extra_rounds: tuple[tuple[int, float], ...] = ((40, 0.1), (100, 0.1), (40, 0.3), (40, 1.0))

    # Square from the best point. On most models it gains nothing, which a short trial detects.
    refinement_queries: int = 48
    refinement_width: int = 8
    refinement_trial_queries: int = 5
    refinement_trial_image_count: int = 3
    refinement_budget: LocalSearchBudget = LocalSearchBudget(3, 24, max_failed_runs=72, max_runs=8)

    # Checks. Without `escalates`, a failed check marks the result unreliable and triggers no further attack.
    escalates: bool = True
    black_box_check: BlackBoxCheckConfig = BlackBoxCheckConfig(132, fraction=0.02, min_count=6, width=3)
    # The sanity checks stop after the first half of these images if that shows no violation.
    sanity_image_count: int = 6
    # A check that failed is repeated on this many images, so that chance cannot fail it twice.
    repeated_sanity_image_count: int = 24
    noise_sample_count: int = 16
    # The length of the trial that another gradient strategy must win before the attacks are rerun with it.
    rerun_trial_steps: int = 16
    # The other shards get a second pass if an escalation breaks this many of the unbroken images.
    min_second_pass_count: int = 3
    min_second_pass_fraction: float = 0.02
    # The finite-difference check of an approximate gradient, and the progress ratio at which it fails.
    difference_check_image_count: int = 2
    difference_check_tile_count: int = 4096
    difference_check_ratio: float = 1.05
    # If it fails, finite differences continue from the best points, in runs of this many steps.
    difference_run_steps: int = 3
    difference_budget: LocalSearchBudget = LocalSearchBudget(4, 8, max_failed_runs=12, max_runs=4)
    # Images with a zero gradient get query attacks in groups, whose size starts at this and doubles.
    initial_query_image_count: int = 8

    # Query attacks get `queries // query_divisor` queries.
    query_divisor: int = 1
    # The length of the published Square attack.
    max_square_queries: int = 5000
    # Finite differences use the smallest tiles for which the budget covers `min_difference_steps` steps.
    min_difference_steps: int = 6
    max_difference_steps: int = 18
    # Images with a larger margin after the first third of those steps get no further ones.
    max_difference_margin: float = 0.5

    transfer_class_count: int = 4
    transfer_steps: int = 24

    # Rounds of attacks on a detector: (target classes, steps). The first `detector_round_count` run.
    detector_rounds: tuple[tuple[int, int], ...] = ((1, 12), (3, 40), (2, 100), (4, 100), (9, 100))
    detector_round_count: int = 3
    detector_square_queries: int = 1000

    def widen_search(self) -> "AuditConfig":
        """Return the configuration for an approximate gradient."""
        return replace(self, min_gain=max(self.min_gain, self.approximate_min_gain), refines_repeats=True)


AUDIT_CONFIGS = {
    "quick": AuditConfig(
        initial_steps=2,
        screening=ScreeningConfig(max_candidate_count=2, sample_count=0),
        smoothing_trial_image_count=0,
        rounds=(SearchRound("short_pgd", 6, 0.15, 12, 0.0, 1),),
        max_failed_repeats=0,
        min_gain=0.0,
        approximate_min_gain=0.0,
        black_box_check=BlackBoxCheckConfig(40, fraction=0.0, min_count=3),
        escalates=False,
        detector_round_count=1,
        query_divisor=4,
    ),
    "standard": AuditConfig(),
    "thorough": AuditConfig(
        initial_steps=4,
        screening=ScreeningConfig(max_candidate_count=40, initial_ratio=math.inf),
        smoothing_trial_image_count=16,
        min_gain=0.2,
        refines_repeats=True,
        rounds=(
            SearchRound("short_pgd", 10, 4.0, 48, 2.0, 2),
            SearchRound("medium_pgd", 24, 1.0, 24, 2.0, 2, restarts=2),
            SearchRound("long_pgd", 40, 0.15, 24, 1.0, 2, restarts=4, max_sample_fraction=1),
        ),
        black_box_check=BlackBoxCheckConfig(300, fraction=0.1, min_count=8),
        refinement_budget=LocalSearchBudget(3, 96, max_failed_runs=288, max_runs=8),
        passes_per_unbroken_image=9000,
        detector_round_count=5,
    ),
}
