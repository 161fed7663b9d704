"""Audit an ImageNet model on photos, at a radius where about a fifth of them stay robust.

AutoAttack would take hours here. Its cost is bounded below by its 9,767 passes for each robust image, and
APGD-CE and APGD-T check the robust images with the smallest clean margins.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from harness import AUTOATTACK_PASSES, Case, build_parser, report_targets, run_autoattack, run_brittle

import brittle
from brittle.models import get_model_spec

# By name: the model and its radius.
MODELS = {
    "resnet18": ("timm:resnet18.a1_in1k", 0.25 / 255),
    "vit": ("hf:google/vit-base-patch16-224", 0.28 / 255),
}
# By photo count: the ratio of passes that the audit must reach.
MIN_PASS_RATIOS = {48: 30, 200: 60}


def load_photo_case(data_directory: Path, name: str, image_count: int, eps: float) -> Case:
    model = brittle.load_model(MODELS[name][0])
    spec = get_model_spec(model)
    images = brittle.load_data(data_directory / "imagenet_200").load_images(spec, limit=image_count)
    return Case(name, model, images.read_images(0, len(images)), images.get_labels(spec, 1000), "linf", eps)


def select_smallest_margins(case: Case, indices: list[int], count: int, device: str) -> Case:
    """Return `case` with the `count` images among `indices` that have the smallest clean margins."""
    with torch.no_grad():
        logits = case.model.to(device).eval()(case.x[indices].to(device)).cpu()
    selected = torch.tensor(indices)[logits.topk(2).values.diff()[:, 0].argsort(descending=True)[:count]]
    return replace(case, x=case.x[selected], y=case.y[selected])


def main() -> bool:
    parser = build_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet18")
    parser.add_argument("--photos", type=int, choices=MIN_PASS_RATIOS, default=48)
    parser.add_argument("--eps", type=float, help="the radius in units of 1/255, instead of the model's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--checked", type=int, default=2, help="the robust images that APGD attacks")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    eps = arguments.eps / 255 if arguments.eps else MODELS[arguments.model][1]
    case = load_photo_case(arguments.data, arguments.model, arguments.photos, eps)
    ratios, robust_indices = [], set()
    for seed in arguments.seeds:
        run = run_brittle(case, arguments.device, seed=seed)
        ratios.append(AUTOATTACK_PASSES * len(run.robust_indices) / run.passes)
        robust_indices |= set(run.robust_indices)
        print(
            f"seed {seed}: {run.passes:,} passes, {run.seconds:.0f} s, robust {run.robust_indices}",
            flush=True,
        )
    min_ratio = MIN_PASS_RATIOS[arguments.photos]
    targets = [(f"at least {min_ratio}× fewer passes: {min(ratios):.1f}×", min(ratios) >= min_ratio)]
    if arguments.checked and robust_indices:
        checked = select_smallest_margins(case, sorted(robust_indices), arguments.checked, arguments.device)
        apgd_run = run_autoattack(checked, arguments.device, apgd_only=True, batch_size=32)
        missed_count = len(checked.x) - len(apgd_run.robust_indices)
        targets.append((f"APGD breaks no robust image: {missed_count} of {len(checked.x)}", not missed_count))
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(not main())
