"""The page of `brittle attack` with a physical attack."""

from brittle.core.formatting import format_count, format_percent, format_percent_range, truncate_name
from brittle.report import summaries
from brittle.report.blocks import (
    CaptionedImage,
    Chart,
    CheckList,
    ImageCard,
    ImageGrid,
    KeyValueList,
    MetricCards,
    Page,
    Section,
    Table,
    Text,
)
from brittle.report.charts import Point, Series, build_line_chart
from brittle.schemas.physical import Measurement, PhysicalRecord, Scene

SIMULATION_NOTE = (
    "Every figure is simulated: the perturbation was rendered onto stored images and rounded to 8 bits. "
    "Nothing was printed or photographed. A stronger or longer attack may succeed more often, so a low "
    "success rate does not show robustness."
)


def build_physical_page(record: PhysicalRecord) -> Page:
    settings = record.settings
    options = [("attack", settings.attack), *settings.options.items(), ("seed", settings.seed)]
    sections = [
        _build_example_section(record),
        _build_texture_section(record),
        _build_area_section(record),
        Section("Checks", [CheckList(record.checks)]),
        summaries.build_reproduction_section(
            record.provenance,
            [record.model, record.data],
            [(name, value) for name, value in options if value not in (None, "")],
        ),
    ]
    return Page(
        "Physical attack",
        f"{settings.attack} on {truncate_name(record.model.name)}",
        _format_headline(record),
        [
            summaries.build_failure_notice(record.checks, record.reliable),
            _build_metric_cards(record),
            _build_measurement_table(record),
            KeyValueList(_describe_run(record)),
            Text(SIMULATION_NOTE, "aside"),
        ],
        [section for section in sections if section],
        [] if record.reliable else [("bad", "Not reliable")],
    )


def _format_headline(record: PhysicalRecord) -> str:
    name, attack, target = truncate_name(record.model.name), record.measurements[0], record.settings.target
    if not record.reliable:
        return f"This attack on {name} is not reliable, and says nothing of its robustness."
    effect = f"succeeds against {name}" if record.data.labelled else f"changes the prediction of {name}"
    if target is not None:
        prediction = _format_class(record, target) if isinstance(target, int) else "the target"
        verb = "predict" if record.settings.threshold is None else "accept the wearer as"
        effect = f"makes {name} {verb} {prediction}"
    if hiding := record.settings.hiding:
        effect = f"hides every “{truncate_name(hiding.name, 60)}” from {name}"
    images = format_count(attack.images, "held-out image" if record.crafted_on else "image")
    population = f"the views of {images}" if attack.views > 1 else images
    return (
        f"In simulation, an attack with {record.change} {effect} on {_format_rate(attack)} of {population}."
    )


def _build_metric_cards(record: PhysicalRecord) -> MetricCards:
    controls = [each for each in record.measurements if each.role == "control"]
    best_control = sorted(controls, key=lambda each: -each.rate)[:1]
    metrics = [
        summaries.build_rate_metric(
            f"Success rate: {each.name.lower()}", each.rate, each.interval, each.images
        )
        for each in (*best_control, record.measurements[0])
    ]
    clean = summaries.build_clean_metric(
        record.data, record.clean_accuracy, record.clean_interval, record.images
    )
    return MetricCards([clean, *metrics] if record.data.labelled else metrics)


def _build_measurement_table(record: PhysicalRecord) -> Table:
    has_written_class = record.measurements[0].captured is not None and record.settings.target is None
    rows = [
        [
            each.name,
            each.role.capitalize(),
            _format_rate(each),
            format_percent_range(each.interval, each.images),
            f"{each.trials:,}",
            *[format_percent((each.captured or 0) / each.trials, each.images)] * has_written_class,
        ]
        for each in record.measurements
    ]
    headings = ["Perturbation", "Role", "Success rate", "95% interval", "Trials"]
    return Table(headings + ["Predicted that class"] * has_written_class, rows, text_columns=[1])


def _describe_run(record: PhysicalRecord) -> list[tuple[str, str]]:
    settings, attack = record.settings, record.measurements[0]
    tested = f"{format_count(attack.images, 'image')} that did not meet the goal when clean"
    if record.crafted_on:
        tested += f"; the attack was optimised on {format_count(record.crafted_on, 'other')}"
    accuracy = f"{format_percent(record.attacked_accuracy, attack.images)} under this attack alone"
    goal = summaries.format_goal(record.model, record.data, settings.target)
    if settings.hiding:
        goal = (
            f"No detection of “{truncate_name(settings.hiding.name, 60)}” with a score above "
            f"{settings.hiding.threshold:g}, anywhere in the image"
        )
    if settings.threshold is not None:
        goal = (
            f"Dodging: a similarity of at most {settings.threshold:g} to the wearer's first image"
            if settings.target is None
            else f"Impersonation: a similarity above {settings.threshold:g} to the target's first image"
        )
    return [
        ("Limits", record.limits),
        ("Goal", goal),
        ("Access", summaries.ACCESS_DESCRIPTIONS[settings.access]),
        ("Tested", tested),
        *[("Accuracy", accuracy)] * (record.data.labelled and record.reliable),
        ("Scope", summaries.format_scope(record.data, record.images)),
        ("Cost", summaries.format_cost(record.cost, record.images)),
    ]


def _build_example_section(record: PhysicalRecord) -> Section | None:
    grids = [
        ImageGrid(cards, title)
        for success, title in ((True, "The attack succeeded"), (False, "The attack failed"))
        if (cards := [_build_card(record, scene) for scene in record.scenes if scene.success == success])
    ]
    description = "Each image when clean, under the attack and under a control, with the model's predictions."
    return Section("Examples", grids, description) if grids else None


def _build_card(record: PhysicalRecord, scene: Scene) -> ImageCard:
    columns, row = record.per_image, scene.row
    name = truncate_name(columns.name[row], 40) if columns.name else f"Image {columns.index[row]:,}"
    images = [
        CaptionedImage(
            each.picture, each.condition, f"{_format_class(record, each.predicted)}, {each.confidence:.0%}"
        )
        for each in scene.shown
    ]
    return ImageCard(f"{name}: {_format_class(record, columns.label[row])}", images)


def _build_texture_section(record: PhysicalRecord) -> Section | None:
    if not (record.textures and record.printing):
        return None
    cards = [
        ImageCard(truncate_name(texture.name, 60), [CaptionedImage(texture.picture, texture.file)])
        for texture in record.textures
    ]
    details = [
        ("From printable colours", f"{record.printing.palette_distance:.1f} levels of 255, on average"),
        ("Between neighbouring pixels", f"{record.printing.roughness:.1f} levels of 255, on average"),
    ]
    return Section(
        "What to print",
        [ImageGrid(cards), KeyValueList(details)],
        "The files are in this report's directory, at the resolution of the model's input.",
        "Print",
    )


def _build_area_section(record: PhysicalRecord) -> Section | None:
    if not record.by_area:
        return None
    names = list(dict.fromkeys(each.name for each in record.by_area))
    measurements = {(each.name, each.area or 0): each for each in (*record.by_area, *record.measurements)}
    areas = sorted(area for name, area in measurements if name == names[0])
    curves = {
        name: [measurements[name, area] for area in areas if (name, area) in measurements] for name in names
    }
    series = [
        Series(name, [Point(each.area or 0, each.rate, each.interval) for each in curve])
        for name, curve in curves.items()
    ]
    rows = [[name, *map(_format_rate, curve)] for name, curve in curves.items()]
    is_on_objects = record.settings.hiding and not record.settings.options.get("mask")
    area_title = "Fraction of each box covered" if is_on_objects else "Fraction of the image covered"
    return Section(
        "Success against area",
        [
            Chart(build_line_chart(series, _format_area), "Attack success rate", area_title),
            Table(["Area", *map(_format_area, areas)], rows),
        ],
        "The same patch, scaled down and up. One optimised for another size would do better at that size.",
        "Area",
    )


def _format_rate(measurement: Measurement) -> str:
    return format_percent(measurement.rate, measurement.images)


def _format_area(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def _format_class(record: PhysicalRecord, class_index: int) -> str:
    """Format a class for a narrow caption: only the first of a comma-separated list of synonyms."""
    return truncate_name(summaries.format_class(record.model, class_index).partition(",")[0], 40)
