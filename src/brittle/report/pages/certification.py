"""The pages of `brittle certify`, for bound propagation and for randomised smoothing."""

from bisect import bisect_right
from collections.abc import Sequence

from brittle.core.formatting import (
    format_count,
    format_duration,
    format_eps,
    format_norm,
    format_percent,
    truncate_name,
)
from brittle.report import summaries
from brittle.report.blocks import (
    Cell,
    Chart,
    Columns,
    KeyValueList,
    MetricCards,
    Notice,
    Page,
    Row,
    Section,
    Table,
    Text,
)
from brittle.report.charts import (
    Point,
    Series,
    build_continuous_chart,
    build_line_chart,
    compute_ticks,
    label_ticks,
)
from brittle.schemas.certification import (
    BaseCertificationRecord,
    Certificates,
    CertificationRecord,
    CertifiedPoint,
    SmoothingRecord,
)

LOWER_BOUND_NOTE = (
    "Certified accuracy is a lower bound: no attack within the budget can break a proved image. "
    "An image without a proof may still be robust."
)
ROUNDING_NOTE = (
    "The proofs are for the traced network in float32, with a margin for rounding at every layer. "
    "They do not apply to a quantised or half-precision copy."
)
# The display name and the description of each method.
METHODS = {
    "interval": ("Interval bounds", "Propagates an interval for each neuron through the network"),
    "fast-lin": ("Fast-Lin", "Bounds each activation by two parallel lines"),
    "crown": ("CROWN", "Bounds each activation by two lines, and back-substitutes them to the input"),
    "alpha-crown": ("CROWN with optimised slopes", "Optimises the lines and cutting planes of each ReLU"),
    "branch-and-bound": ("Branch and bound", "Splits ReLUs into active and inactive, and proves each case"),
}
SMOOTHING_CURVE_POINTS = 200
# Below this ratio of smoothed to clean accuracy, the model was probably not trained with the noise.
MIN_SMOOTHED_ACCURACY_RATIO = 0.7


def build_certification_page(record: CertificationRecord) -> Page:
    name, count = truncate_name(record.model.name), record.images
    claim = "is proved correct" if record.data.labelled else "is proved to keep its prediction"
    metrics = [
        summaries.build_clean_metric(record.data, record.clean_accuracy, record.clean_interval, count),
        summaries.build_rate_metric(
            get_certified_name(record.data.labelled),
            record.certified_accuracy,
            record.certified_interval,
            count,
        ),
    ]
    details = [("Bounds", format_methods(record))]
    if record.scale:
        factors = [factor for channel in record.scale for row in channel for factor in row]
        fixed = format_percent(factors.count(0) / len(factors), len(factors))
        details.append(
            ("Scale", f"From {min(factors):g} to {max(factors):g}; {fixed} of values cannot change")
        )
    curves = [_build_curve(record, result.norm, result.curve) for result in record.norms]
    method_description = (
        "Each bound runs only on the images that cheaper ones left undecided, "
        "and that a short attack did not break."
    )
    settings = [("Method", record.method), ("Branches", record.branches)]
    sections = [
        Section(
            f"{get_certified_name(record.data.labelled)} against the budget",
            curves,
            "Points are measured, with 95% intervals.",
            "Budget",
        ),
        build_method_section(record, method_description),
        summaries.build_reproduction_section(record.provenance, [record.model, record.data], settings),
    ]
    return Page(
        "Certification",
        f"Certification of {name}",
        f"{name} {claim} {_format_coverage(record)}{', times a scale for each value' * bool(record.scale)}.",
        [
            summaries.build_failure_notice(record.checks, record.reliable),
            MetricCards(metrics),
            Text(LOWER_BOUND_NOTE, "aside"),
            Notice("warn", [] if record.data.labelled else [summaries.UNLABELLED_NOTE]),
            Columns([_build_outcome_table(record), KeyValueList([*details, *_describe_run(record)])]),
            Text(f"{ROUNDING_NOTE} {summaries.format_preprocessing(record.data)}", "aside"),
        ],
        sections,
    )


def build_smoothing_page(record: SmoothingRecord) -> Page:
    name, count = truncate_name(record.model.name), record.images
    claim = "certified correct" if record.data.labelled else "certified to keep the model's prediction"
    metrics = [
        summaries.build_clean_metric(
            record.data, record.clean_accuracy, record.clean_interval, count, "The model, without noise"
        ),
        summaries.build_rate_metric(
            "Smoothed, clean" if record.data.labelled else "Smoothed, predictions kept",
            record.smoothed_accuracy,
            record.smoothed_interval,
            count,
        ),
        summaries.build_rate_metric(
            "Smoothed, certified", record.certified_accuracy, record.certified_interval, count
        ),
    ]
    caveats = [
        "The smoothed classifier predicts the model's most frequent class over many noisy copies of the "
        "image. Only that classifier has this robustness. The certificates are statistical: each is wrong "
        f"with a probability of at most {record.alpha:g}."
    ]
    if record.smoothed_accuracy < MIN_SMOOTHED_ACCURACY_RATIO * record.clean_accuracy:
        caveats.append(
            "The noise greatly lowers this model's accuracy. Train it with that noise, or lower sigma."
        )
    details = [
        (
            "Noise",
            f"Gaussian with sigma {record.sigma:g}, {'clipped to [0, 1]' if record.clip else 'not clipped'}",
        ),
        ("Samples", f"{record.samples:,} for each certificate"),
        ("Abstains", f"On {format_percent(record.abstention_rate, count)} of the images"),
        ("Radius", f"{record.mean_radius:.3g} in L2 on average, with 0 for images without a certificate"),
    ]
    settings = [
        (key.capitalize(), getattr(record, key)) for key in ("sigma", "samples", "alpha", "clip", "seed")
    ]
    return Page(
        "Randomised smoothing",
        f"Smoothing of {name}",
        f"The smoothed version of {name} is {claim} {_format_coverage(record)}.",
        [
            summaries.build_failure_notice(record.checks, record.reliable),
            MetricCards(metrics),
            Notice("warn", caveats, "This certifies the smoothed classifier, not the model itself."),
            Notice("warn", [] if record.data.labelled else [summaries.UNLABELLED_NOTE]),
            Columns([KeyValueList(details, "Smoothing"), KeyValueList(_describe_run(record), "This run")]),
            Text(summaries.format_preprocessing(record.data), "aside"),
        ],
        [
            _build_smoothing_section(record),
            summaries.build_reproduction_section(record.provenance, [record.model, record.data], settings),
        ],
    )


def get_certified_name(labelled: bool) -> str:
    return "Certified accuracy" if labelled else "Predictions certified"


def count_outcomes(certified: list[bool], unbroken_count: int, correct_count: int) -> dict[str, int]:
    """Count the images of each outcome, from the best to the worst."""
    return {
        "Proved": sum(certified),
        "Undecided": unbroken_count - sum(certified),
        "Broken": correct_count - unbroken_count,
        "Wrong when clean": len(certified) - correct_count,
    }


def format_methods(certificates: Certificates) -> str:
    if certificates.branches:
        branches = format_count(certificates.branches, "branch", "branches")
        return f"Cheapest first, ending with up to {branches} per image"
    name = METHODS.get(certificates.method, (certificates.method,))[0]
    return f"{name} alone" if certificates.method == "interval" else f"Cheapest first, ending with {name}"


def build_method_section(certificates: Certificates, description: str) -> Section:
    rows: list[Row] = [
        [
            Cell(*METHODS.get(stage.name, (stage.name, None))),
            f"{stage.tried:,}",
            f"{stage.proved:,}",
            format_duration(stage.seconds),
        ]
        for stage in certificates.stages
    ]
    description += " An image counts once for each radius."
    return Section(
        "Which bound proved what", [Table(["Bound", "Tried", "Proved", "Time"], rows)], description, "Bounds"
    )


def build_certified_series(name: str, clean_accuracy: float, curve: Sequence[CertifiedPoint]) -> Series:
    points = [Point(point.eps, point.certified_accuracy, point.interval) for point in curve if point.eps]
    return Series(name, [Point(0, clean_accuracy), *points])


def _format_coverage(record: CertificationRecord | SmoothingRecord) -> str:
    return (
        f"on {format_percent(record.certified_accuracy, record.images)} of "
        f"{format_count(record.images, 'image')}, under every perturbation of "
        f"{summaries.format_max_radii(record.budgets)}"
    )


def _describe_run(record: BaseCertificationRecord) -> list[tuple[str, str]]:
    return [
        ("Budget", summaries.format_budgets(record.budgets)),
        ("Scope", summaries.format_scope(record.data, record.images, record.model)),
        ("Cost", summaries.format_runtime(record.seconds, record.device)),
    ]


def _build_curve_table(norm: str, curve: Sequence[CertifiedPoint], image_count: int) -> Table:
    points = [(format_eps(point.eps), point.certified_accuracy, point.interval) for point in curve]
    return summaries.build_accuracy_table(points, image_count, [f"{format_norm(norm)} radius", "Certified"])


def _build_curve(record: CertificationRecord, norm: str, curve: Sequence[CertifiedPoint]) -> Columns:
    name = get_certified_name(record.data.labelled)
    lines = build_line_chart([build_certified_series(name, record.clean_accuracy, curve)])
    return Columns(
        [
            Chart(lines, f"Proved under {format_norm(norm)}", f"{format_norm(norm)} radius"),
            _build_curve_table(norm, curve, record.images),
        ],
        wide_first=True,
    )


def _build_outcome_table(record: CertificationRecord) -> Table:
    correct = record.per_image.correct
    unbroken_count = sum(
        is_correct and not broken for is_correct, broken in zip(correct, record.broken, strict=True)
    )
    return Table(
        ["Outcome", "Images", "Fraction"],
        [
            [
                "Broken by a short attack" if outcome == "Broken" else outcome,
                f"{count:,}",
                format_percent(count / record.images, record.images),
            ]
            for outcome, count in count_outcomes(record.certified, unbroken_count, sum(correct)).items()
        ],
    )


def _build_smoothing_section(record: SmoothingRecord) -> Section:
    radii = sorted(radius for radius in record.radius if radius is not None)
    ticks = compute_ticks(record.largest_radius)
    eps_values = (ticks[-1] * step / SMOOTHING_CURVE_POINTS for step in range(SMOOTHING_CURVE_POINTS + 1))
    points = [Point(eps, (len(radii) - bisect_right(radii, eps)) / record.images) for eps in eps_values]
    name = get_certified_name(record.data.labelled)
    lines = build_continuous_chart([Series(name, points)], label_ticks(ticks))
    chart = Chart(lines, f"{name} of the smoothed classifier", "L2 radius")
    tables = [_build_curve_table(result.norm, result.curve, record.images) for result in record.norms]
    return Section(
        f"{name} against the radius",
        [Columns([chart, *tables])],
        f"The curve ends at {record.largest_radius:.3g}, the largest radius that this sigma and sample count "
        "can certify. An L∞ budget counts as the L2 ball that contains it.",
        "Radius",
    )
