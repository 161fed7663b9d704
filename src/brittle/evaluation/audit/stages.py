"""The audit's stages: stable identifiers, stored names, and cost totals.

Neither an identifier nor a name is hashed into a random key, so renaming a stage changes no verdict. The
strings that the attacks pass to `derive` and `make_rows` are hashed, and must keep their values.
"""

from collections.abc import Iterable

from brittle.schemas.audit import Stage

# Name templates by stage identifier.
STAGE_NAMES = {
    "setup": "input validation, fingerprint and PNG export",
    "acceleration_trial": "trial of precision and compilation (selected: {choice})",
    "clean": "clean pass",
    "gradient_diagnostics": "gradient diagnostics",
    "warm_start": "PGD, {steps} steps, from the larger radius's example",
    "curve_search": "PGD through the pixel curve",
    "initial_pgd": "PGD, {steps} steps, margin loss",
    "smoothing_selection": "smoothing selection (PGD, {steps} steps)",
    "class_screening": "targeted FGSM, margin loss",
    "short_pgd": "targeted PGD, {steps} steps, margin loss",
    "medium_pgd": "targeted PGD, {steps} steps, margin loss, {starts}",
    "long_pgd": "targeted PGD, {steps} steps, margin loss, {starts}",
    "square_refinement": "Square from the best point",
    "copy_transfer": "transfer from the dequantised copy",
    "rounding_search": "PGD and random search on the quantised runtime",
    "sanity_checks": "sanity checks",
    "square": "Square",
    "proof_seeds": "PGD, {steps} steps, from unproved subdomains",
    "finite_differences": "PGD with finite differences",
    "last_layer": "transfer from the last layer's logits",
    "transfer": "transfer PGD, {steps} steps, margin loss",
    "guided_search": "search guided by surrogates",
    "rays": "RayS",
    "hop_skip_jump": "HopSkipJump",
    "label_only": "label-only boundary attack",
    "classifier_only": "transfer from the undefended classifier",
    "joint_pgd": "joint PGD on classifier and detector, {steps} steps",
    "orthogonal_pgd": "Orthogonal PGD, {steps} steps",
    "logit_matching": "PGD, {steps} steps, logit-matching loss",
    "loss_selection": "loss selection (PGD, {steps} steps)",
    "internal_scores": "targeted PGD, margin loss on {scores}",
    "surrogate_verification": "verification of the surrogate losses' iterates",
    "expected_error_pgd": "EOT PGD, {steps} steps, expected-error loss",
    "candidate_selection": "candidate selection on separate samples",
    "reference_images": "reference images of each batch",
    "padding": "batch padding",
    "scoring": "scoring on fresh samples",
    "task_measurement": "measurement of the task's metrics",
    "all_labels_pgd": "PGD, {steps} steps, on all labels at once",
    "similarity_pgd": "PGD, {steps} steps, on the similarity",
    "all_parts_pgd": "PGD, {steps} steps, on all pixels or objects",
    "continued_pgd": "PGD, {steps} steps, from the best point",
    "part_targets_pgd": "targeted FGSM on each pixel's nearest classes",
    "miou_pgd": "PGD, {steps} steps, on mIoU",
    "mean_ap_pgd": "PGD, {steps} steps, on mAP",
    "objects_pgd": "PGD, {steps} steps, on surviving objects",
    "apgd_ce": "APGD-CE",
    "apgd_t": "APGD-T",
    "fab_t": "FAB-T",
}


def merge_stages(stages: Iterable[Stage]) -> list[Stage]:
    """Sum the successes and costs of the stages that share a name, in order of first appearance."""
    totals: dict[str, Stage] = {}
    for stage in stages:
        if total := totals.get(stage.name):
            fields = ("broken", "forward", "backward", "seconds")
            stage = total.model_copy(
                update={key: getattr(total, key) + getattr(stage, key) for key in fields}
            )
        totals[stage.name] = stage
    return list(totals.values())
