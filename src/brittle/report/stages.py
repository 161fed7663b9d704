"""Names and descriptions of an audit's stages."""

import re
from collections.abc import Sequence

from brittle.evaluation.audit.stages import STAGE_NAMES
from brittle.report.blocks import Cell
from brittle.schemas.audit import AuditRecord, Stage

# By `Stage.id`.
STAGE_DESCRIPTIONS = {
    "setup": "Passes outside the attacks",
    "acceleration_trial": "Times the search in half precision or compiled. The verifier uses neither",
    "clean": "Classifies the unperturbed images",
    "gradient_diagnostics": "Tests the gradient, and selects BPDA or EOT if needed",
    "warm_start": "Projects examples from a larger radius onto this one",
    "curve_search": "Selects the pixels that cross a threshold in the preprocessing most cheaply",
    "initial_pgd": "A few steps on every correctly classified image",
    "smoothing_selection": "Selects how much to smooth activations in the backward pass",
    "class_screening": "One step towards each likely wrong class, to rank the classes",
    "short_pgd": "Short runs on the image and class pairs with the smallest margins",
    "medium_pgd": "Longer runs on fewer pairs",
    "long_pgd": "The longest runs, with varied step sizes and smoothing",
    "square_refinement": "Random search that continues from PGD's best point",
    "copy_transfer": "Tries the best points of the dequantised copy on the quantised runtime",
    "rounding_search": "Exploits rounding on the images that the dequantised copy left near the boundary",
    "sanity_checks": "Experiments that would expose gradient masking",
    "proof_seeds": "Starts from the points at which branch and bound could not finish a proof",
    "square": "Score-based random search, which uses no gradient",
    "finite_differences": "Steps along a gradient that is estimated from scores",
    "last_layer": "Attacks the last layer's values before the outputs saturate",
    "loss_selection": "Compares the output margin with losses on the model's internal class scores",
    "internal_scores": "Attacks with a loss that did not win the comparison",
    "surrogate_verification": "Evaluates the real model at every step of an attack on internal scores",
    "expected_error_pgd": "Maximizes a random model's probability of an error",
    "candidate_selection": "Compares each image's candidate points on separate samples",
    "transfer": "Examples computed on a surrogate model",
    "guided_search": "Transfer, then queries along the surrogate models' gradients",
    "rays": "Decision-based search along rays",
    "hop_skip_jump": "Decision-based search along the decision boundary",
    "label_only": "Decision-based search along the decision boundary",
    "classifier_only": "Examples for the classifier alone that the detector accepts",
    "joint_pgd": "Attacks the classifier and the detector together",
    "orthogonal_pgd": "Steps against the classifier or the detector, orthogonal to the other's gradient",
    "logit_matching": "Matches the logits of a clean image of another class",
    "reference_images": "Clean images that complete the batch of a model that adapts to it",
    "padding": "Rows that fill a batch to one of the few sizes for which the search model is compiled",
    "scoring": "Evaluates each image on fresh samples of the model's randomness",
    "task_measurement": "Evaluates the model at each best point",
    "all_labels_pgd": "Finds the labels that are easy to flip, before the others are attacked singly",
    "similarity_pgd": "Continues past the threshold, for the ROC curve",
    "all_parts_pgd": "A success leaves none of an image's pixels or objects correct",
    "continued_pgd": "Repeated on each image while it gains",
    "part_targets_pgd": "Finds wrong classes that the untargeted loss overlooks",
    "miou_pgd": "Weighs each error by its effect on the mean over classes",
    "mean_ap_pgd": "Lowers true scores below the threshold, and raises false ones",
    "objects_pgd": "Spends an image's whole budget on a few objects, or on one",
    "apgd_ce": "APGD on the cross-entropy loss",
    "apgd_t": "Targeted APGD on the DLR loss, for each of the nearest classes",
    "fab_t": "Targeted minimum-norm search for each class boundary",
}

# Version 0.1.0 stored no `Stage.id`. These are its names whose id is not the name in snake case.
_LEGACY_STAGE_IDS = {
    "clean pass": "clean",
    "diagnosis": "gradient_diagnostics",
    "opening": "initial_pgd",
    "pilot": "smoothing_selection",
    "screening": "class_screening",
    "heats": "short_pgd",
    "semi-finals": "medium_pgd",
    "finals": "long_pgd",
    "polish": "square_refinement",
    "HopSkipJump": "hop_skip_jump",
    "LabelOnly": "label_only",
    "past the detector": "classifier_only",
    "joint ascent": "joint_pgd",
}


def build_stage_cell(record: AuditRecord, stage: Stage) -> Cell:
    """Return the display name of `stage`, with its description as the detail."""
    stage_id, name = stage.id, stage.name
    if stage_id is None:
        stage_id = _LEGACY_STAGE_IDS.get(name, re.sub("[ -]", "_", name.lower()))
        name = _format_legacy_name(record, stage_id) if stage_id in STAGE_NAMES else name
    return Cell(name[:1].upper() + name[1:], STAGE_DESCRIPTIONS.get(stage_id))


def _format_legacy_name(record: AuditRecord, stage_id: str) -> str:
    """Format the current name of a stage with the step count that version 0.1.0 used, where it is known."""
    effort = record.settings.effort
    counts: Sequence[int | str] = {"quick": (2, 6), "thorough": (4, 10, 24, "40 to 100")}.get(
        effort, (3, 6, 16, 32)
    )
    # If this check did not pass, a standard audit repeated its stages with the thorough step counts.
    if effort == "standard" and any(
        check.name == "More steps change little" and check.status != "passed" for check in record.checks
    ):
        counts = ("3 or 4", "6 or 10", "16 or 24", "32 or 40")
    stage_ids = ("smoothing_selection", "initial_pgd", "short_pgd", "medium_pgd", "long_pgd")
    steps = dict(zip(stage_ids, (4, *counts), strict=False)).get(stage_id)
    template = STAGE_NAMES[stage_id] if steps else STAGE_NAMES[stage_id].replace(", {steps} steps", "")
    return template.format(steps=steps, starts="4 restarts" if stage_id == "long_pgd" else "random start")
