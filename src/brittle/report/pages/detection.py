"""The page of `brittle detect`."""

from collections import Counter
from statistics import fmean

from brittle.core.formatting import format_count, format_eps, format_list, format_percent
from brittle.core.statistics import compute_binomial_interval
from brittle.report import summaries
from brittle.report.blocks import (
    Block,
    CaptionedImage,
    Cell,
    Chart,
    Columns,
    ImageCard,
    ImageGrid,
    KeyValueList,
    Notice,
    Page,
    Row,
    Section,
    Table,
    Text,
    Tone,
)
from brittle.report.charts import (
    PERCENT_TICKS,
    Point,
    Series,
    build_continuous_chart,
    compute_ticks,
    label_ticks,
)
from brittle.report.summaries import MISSING
from brittle.schemas.detection import (
    ADAPTIVE_ATTACK,
    MAX_BYPASS_DISTANCE_RATIO,
    DetectionRecord,
    DetectorResult,
    DetectorVerdict,
    PerfectKnowledgeResult,
)

VERDICT_LABELS: dict[DetectorVerdict, tuple[str, Tone]] = {
    "ineffective": ("ineffective", "bad"),
    "bypassed": ("bypassed", "bad"),
    "costly": ("bypassed at a cost", "warn"),
    "held": ("not bypassed", "good"),
    "inconclusive": ("inconclusive", "warn"),
}
# A custom score with a lower mean AUC probably has the wrong sign.
MAX_INVERTED_AUC = 0.3
APPROXIMATE_CURVE_POINTS = 50
OVERVIEW_NOTE = (
    "Stopped is the fraction of examples, computed on the undefended model, that the defence flags or "
    "corrects. Success is the attack success rate of an adaptive attacker, whose examples must be both "
    "misclassified and unflagged. Cost is that attacker's mean L2 distance divided by the undefended "
    "model's. A large enough perturbation always succeeds, so the cost is what counts, and a better attack "
    "could only lower it."
)


def build_detection_page(record: DetectionRecord) -> Page:
    skipped = [f"{detector.name}: {detector.reason}" for detector in record.skipped]
    sections = [
        Section(result.title, _build_detector_blocks(record, result), _format_verdict(result), result.name)
        for result in record.detectors
    ]
    settings = [("Seed", record.seed), ("Training data", record.train or "none")]
    sections.append(
        summaries.build_reproduction_section(record.provenance, [record.model, record.data], settings)
    )
    return Page(
        "Detectors",
        f"Detectors on {record.model.name}",
        _format_headline(record),
        [
            Notice("warn", [] if record.complete else ["Only the detectors that finished are listed."]),
            _build_overview(record),
            Text(OVERVIEW_NOTE, "aside"),
            KeyValueList(_describe_run(record)),
            Notice("warn", skipped, "Not tested" if skipped else None),
        ],
        sections,
    )


def _format_headline(record: DetectionRecord) -> str:
    if len(record.detectors) == 1:
        return f"{record.detectors[0].title}: {_format_verdict(record.detectors[0])}"
    counts = Counter(result.verdict for result in record.detectors)
    parts = [
        f"{counts[verdict]} {'is' if counts[verdict] == 1 else 'are'} {label}"
        for verdict, (label, _) in VERDICT_LABELS.items()
        if counts[verdict]
    ]
    return f"Of {len(record.detectors)} detectors, {format_list(parts)}."


def _format_verdict(result: DetectorResult) -> str:
    text, adaptive = f"{VERDICT_LABELS[result.verdict][0].capitalize()}.", result.perfect_knowledge
    if adaptive is None:
        return f"{text} It tests sets and never one image{_format_set_outcome(result)}."
    if best := max(result.zero_knowledge, key=lambda attack: attack.stopped / attack.examples, default=None):
        text += f" It stops {_format_rate(best.stopped, best.examples)} of {best.attack}'s examples at best."
    text += (
        f" An adaptive attack succeeds on {adaptive.worst.wins:,} of {format_count(adaptive.images, 'image')}"
    )
    ratio = adaptive.worst.ratio
    text += (
        f", with {_format_ratio(ratio)} the perturbation that the undefended model needs." if ratio else "."
    )
    if result.verdict == "inconclusive" and adaptive.flat:
        text += " Its score gives no gradient, so that cost may be far too high."
    aucs = [attack.roc.auc for attack in result.zero_knowledge if attack.roc]
    # Only custom scores have no paper.
    if not result.paper and aucs and fmean(aucs) < MAX_INVERTED_AUC:
        text += (
            " Examples score lower than clean images, and high scores are rejected: try negating the score."
        )
    return text


def _format_set_outcome(result: DetectorResult) -> str:
    attack = ADAPTIVE_ATTACK if result.set_attack else "C&W"
    largest = {test.attack: test for test in result.set_tests}.get(attack)
    if largest is None:
        return ""
    text = f". It flags {largest.flagged:.0%} of the sets of {largest.size}"
    if not result.set_attack:
        return f"{text} C&W examples"
    ratio = _format_ratio(result.set_attack.ratio)
    return f"{text} adaptive examples, which have {ratio} the perturbation that the undefended model needs"


def _build_overview(record: DetectionRecord) -> Table:
    attack_names = [attack.name for attack in record.bare_attacks]
    rows: list[Row] = []
    for result in record.detectors:
        stopped = {each.attack: _format_rate(each.stopped, each.examples) for each in result.zero_knowledge}
        # `set_tests` is sorted by size, so the largest size overwrites the others.
        stopped |= {test.attack: f"{test.flagged:.0%}" for test in result.set_tests if test.attack}
        adaptive, (label, tone) = result.perfect_knowledge, VERDICT_LABELS[result.verdict]
        worst = adaptive.worst if adaptive else result.set_attack
        rows.append(
            [
                Cell(result.name, "of sets" if result.role == "sets" else None),
                MISSING if result.false_positive_rate is None else format_percent(result.false_positive_rate),
                *(stopped.get(name, MISSING) for name in attack_names),
                _format_rate(adaptive.worst.wins, adaptive.images) if adaptive else MISSING,
                _format_ratio(worst.ratio) if worst else MISSING,
                Cell(label, tone=tone),
            ]
        )
    headings = [
        "Detector",
        "FPR",
        *(f"{name} stopped" for name in attack_names),
        "Success",
        "Cost",
        "Verdict",
    ]
    return Table(headings, rows, text_columns=[len(headings) - 1])


def _describe_run(record: DetectionRecord) -> list[tuple[str, str]]:
    distances, splits = [distance for distance in record.undefended if distance is not None], record.splits
    goal = "a random wrong class each, except by FGSM" if record.targeted else "any wrong class"
    attacks = [
        f"{attack.name} succeeds on {attack.fooled:,}"
        + (f" at L2 {attack.mean_l2:.3g}" if attack.mean_l2 else "")
        for attack in record.bare_attacks
    ]
    return [
        (
            "Model",
            f"{record.model.name}, {format_percent(record.clean_accuracy)} correct on {record.data.name}"
            if record.data.labelled
            else f"{record.model.name} on {record.data.name}, which has no labels",
        ),
        ("Attacked", f"{format_count(record.images, 'image')}, targeting {goal}"),
        ("Undefended", f"mean L2 {fmean(distances):.3g} at best" if distances else "no attack succeeded"),
        ("Attacks", f"{'; '.join(attacks)}. FGSM's L∞ budget is {format_eps(record.eps)}"),
        (
            "Images",
            f"{splits.fitting:,} to fit, {splits.calibration:,} to calibrate at {format_percent(record.fpr)} "
            f"FPR, {splits.test:,} to test, {splits.attacker:,} for the attacker",
        ),
        ("Substitute", record.substitute or "none, so no limited-knowledge attack was run"),
        ("Time", summaries.format_runtime(record.cost.seconds, record.cost.device, record.cost.workers)),
    ]


def _build_detector_blocks(record: DetectionRecord, result: DetectorResult) -> list[Block]:
    details = {
        "Paper": result.paper,
        "Layers": ", ".join(result.layers),
        "Threshold": "" if result.threshold is None else f"{result.threshold:.6g}",
        "Clean images": f"{format_percent(result.accuracy)} correct and accepted, "
        f"from {format_percent(record.clean_accuracy)}"
        if record.data.labelled
        else f"{format_percent(result.accuracy)} accepted with their prediction unchanged",
        "Specific attack": result.bypass,
    }
    if result.role == "sets":
        # It accepts or rejects no single image.
        del details["Clean images"]
    blocks: list[Block] = [KeyValueList([(key, value) for key, value in details.items() if value])]
    if result.set_tests:
        blocks.append(_build_set_table(result))
    if result.zero_knowledge:
        blocks.append(_build_zero_knowledge_table(result))
    if adaptive := result.perfect_knowledge:
        charts = [_build_roc_chart(result), _build_distance_chart(record, adaptive)]
        blocks += [_build_perfect_knowledge_table(adaptive), Columns([chart for chart in charts if chart])]
        rows: list[Row] = [
            [f"{each.kappa:g}", _build_count_cell(each.wins, adaptive.images), f"{each.mean_l2:.3g}"]
            for each in result.limited_knowledge
        ]
        if rows:
            title = "Limited knowledge: computed on the substitute"
            blocks.append(Table(["κ", "Success rate", "Mean L2"], rows, title))
    if result.specimens:
        blocks.append(_build_examples(record, result))
    return [*blocks, *(Text(note, "aside") for note in result.notes)]


def _build_set_table(result: DetectorResult) -> Table:
    rates = {(test.attack, test.size): f"{test.flagged:.0%}" for test in result.set_tests}
    attacks, sizes = (list(dict.fromkeys(keys)) for keys in zip(*rates, strict=True))
    return Table(
        ["Images in a set", *map(str, sizes)],
        [[attack or "Clean", *(rates.get((attack, size), MISSING) for size in sizes)] for attack in attacks],
        "Sets that are flagged",
    )


def _build_zero_knowledge_table(result: DetectorResult) -> Table:
    rows: list[Row] = [
        [
            each.attack,
            f"{each.examples:,}",
            _build_count_cell(each.stopped, each.examples),
            *([f"{roc.auc:.3f}", f"{roc.tpr_at_1:.0%}", f"{roc.tpr_at_5:.0%}"] if (roc := each.roc) else []),
        ]
        for each in result.zero_knowledge
    ]
    rates = (
        ["True-positive rate", "AUC", "At 1% FPR", "At 5% FPR"] if result.role == "flags" else ["Corrected"]
    )
    return Table(["Attack", "Examples", *rates], rows, "Zero knowledge: computed on the undefended model")


def _build_perfect_knowledge_table(adaptive: PerfectKnowledgeResult) -> Table:
    attacks = {"Generic": adaptive.generic}
    if adaptive.purpose_made:
        attacks = {"Detector-specific": adaptive.purpose_made, **attacks, "Worst case": adaptive.worst}
    rows: list[Row] = [
        [
            name,
            _build_count_cell(attack.wins, adaptive.images),
            MISSING if attack.mean_l2 is None else f"{attack.mean_l2:.3g}",
            _format_ratio(attack.ratio),
        ]
        for name, attack in attacks.items()
    ]
    return Table(
        ["Attack", "Success rate", "Mean L2", "Cost"],
        rows,
        f"Perfect knowledge: a cost up to {MAX_BYPASS_DISTANCE_RATIO:g}× counts as bypassed",
    )


def _build_roc_chart(result: DetectorResult) -> Chart | None:
    series = [
        Series(each.attack, [Point(0, 0), *(Point(*rates) for rates in each.roc.curve)])
        for each in result.zero_knowledge
        if each.roc
    ]
    if not series:
        return None
    return Chart(
        build_continuous_chart(series, PERCENT_TICKS), "ROC: examples flagged", "Clean images flagged"
    )


def _build_distance_chart(record: DetectionRecord, adaptive: PerfectKnowledgeResult) -> Chart | None:
    curves = [
        (name, sorted(distance for distance in distances if distance is not None), total)
        for name, distances, total in (
            ("Original model", record.undefended, record.images),
            ("Defended", adaptive.worst.distances, adaptive.images),
        )
    ]
    if not all(distances for _, distances, _ in curves):
        return None
    ticks = compute_ticks(max(distances[-1] for _, distances, _ in curves))
    series = []
    for name, distances, total in curves:
        # Subsampled from the end, so that the largest distance is always included.
        ranks = range(len(distances), 0, -max(1, len(distances) // APPROXIMATE_CURVE_POINTS))
        points = [Point(distances[rank - 1], rank / total) for rank in reversed(ranks)]
        series.append(Series(name, [Point(0, 0), *points, Point(ticks[-1], points[-1].y)]))
    return Chart(build_continuous_chart(series, label_ticks(ticks)), "Attack success rate", "L2 budget")


def _build_examples(record: DetectionRecord, result: DetectorResult) -> ImageGrid:
    names = dict(enumerate(record.model.class_names or []))
    cards = [
        ImageCard(
            f"L2 {each.distance:.3g}",
            [
                CaptionedImage(each.clean, names.get(each.label, f"class {each.label}"), "clean"),
                CaptionedImage(each.change, "perturbation", f"×{each.gain:.3g}"),
                CaptionedImage(
                    each.adversarial, names.get(each.predicted, f"class {each.predicted}"), "accepted"
                ),
            ],
        )
        for each in result.specimens
    ]
    return ImageGrid(cards, "Examples that bypass it: an easy, a typical and a hard one")


def _build_count_cell(count: int, total: int) -> Cell:
    if not total:
        return Cell(MISSING)
    return summaries.build_rate_cell(count / total, compute_binomial_interval(count, total), total)


def _format_rate(count: int, total: int) -> str:
    """Format an integer percentage that is 0% only if `count` is 0, and 100% only if it is `total`."""
    if not total:
        return MISSING
    return f"{min(max(count / total, 0.01 * bool(count)), 1 - 0.01 * (count < total)):.0%}"


def _format_ratio(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{ratio:.2f}×"
