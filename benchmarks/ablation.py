"""Remove each stage of the `standard` search in turn, on networks and images that it was not tuned on."""

from dataclasses import replace
from unittest.mock import patch

import torch
from harness import Case, build_parser, load_case, print_header, print_row, run_brittle

from brittle.evaluation.audit.config import AUDIT_CONFIGS, AuditConfig, ScreeningConfig

INDICES = range(8000, 8300)
CASES = (
    ("mnist_madry_tiny", "linf", 0.25),
    ("mnist_wong_kolter_01", "linf", 0.14),
    ("mnist_fast_fgsm", "linf", 0.3),
    ("mnist_cnn_a_adv", "linf", 0.3),
    ("cifar10_cnn_a_mix4", "linf", 5 / 255),
    ("cifar10_marabou_small", "linf", 1.5 / 255),
    ("cifar10_sri_resnet_a", "linf", 2 / 255),
    ("cifar10_oval_base", "l2", 0.5),
)


def build_ablations(config: AuditConfig) -> dict[str, AuditConfig]:
    fixed_smoothing = replace(config, smoothing_trial_image_count=0)
    return {
        "Nothing": config,
        "Smoothed gradients": replace(fixed_smoothing, default_smoothing=0.0),
        "Smoothing selection": fixed_smoothing,
        "Class screening": replace(config, screening=ScreeningConfig(max_candidate_count=1, sample_count=0)),
        **{
            f"`{removed.stage_id}`": replace(
                config, rounds=tuple(kept for kept in config.rounds if kept is not removed)
            )
            for removed in config.rounds
        },
        "Square from the best point": replace(
            config, refinement_budget=replace(config.refinement_budget, max_images_per_step=0)
        ),
    }


def measure_config(config: AuditConfig, cases: list[Case], seeds: list[int], device: str) -> tuple[list, int]:
    """Return the number of robust images of each case, and the passes of all, both summed over `seeds`."""
    with patch.dict(AUDIT_CONFIGS, standard=config):
        runs = [[run_brittle(case, device, seed=seed) for seed in seeds] for case in cases]
    robust_counts = [sum(len(run.robust_indices) for run in case_runs) for case_runs in runs]
    return robust_counts, sum(run.passes for case_runs in runs for run in case_runs)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    cases = [load_case(arguments.data, model, INDICES, norm, eps) for model, norm, eps in CASES]
    print_header("Removed", "Robust images, by case", "In all", "Passes")
    for name, config in build_ablations(AUDIT_CONFIGS["standard"]).items():
        robust_counts, passes = measure_config(config, cases, arguments.seeds, arguments.device)
        print_row(name, robust_counts, sum(robust_counts), f"{passes:,}")


if __name__ == "__main__":
    main()
