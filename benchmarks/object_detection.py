"""Compare the object-detection audit of DETR with PGD on its training loss, which is ART's method.

python benchmarks/object_detection.py DATA_DIRECTORY --eps 1/255 --limit 5 --size 320
"""

import argparse
import time
from fractions import Fraction
from pathlib import Path

import torch
from torchvision.ops import box_convert

import brittle
from brittle.api.tasks import TASKS, TaskRequest
from brittle.evaluation.tasks.mean_ap import compute_mean_ap

PGD_STEPS, STEP_FRACTION = 40, 0.25


def run_training_loss_pgd(model, x, criterion, eps):
    """The loss is DETR's own, with Hungarian matching: classes, box distances and generalised IoU."""
    labels = [
        {"class_labels": classes[is_object], "boxes": box_convert(boxes[is_object], "xyxy", "cxcywh")}
        for boxes, classes, is_object in zip(
            criterion.boxes, criterion.classes, criterion.is_target, strict=True
        )
    ]
    point = x.clone()
    for _ in range(PGD_STEPS):
        loss = model.network((point.requires_grad_() - model.mean) / model.std, labels=labels).loss
        step = STEP_FRACTION * eps * torch.autograd.grad(loss, point)[0].sign()
        point = (point.detach() + step).clamp(x - eps, x + eps).clamp(0, 1)
    return point


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the directory that holds coco_val_50")
    parser.add_argument("--eps", type=lambda text: float(Fraction(text)), default=1 / 255)
    parser.add_argument("--limit", type=int, default=5)
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--efforts", nargs="+", default=["quick", "standard"])
    parser.add_argument("--out", type=Path, help="a directory for the audits' reports")
    arguments = parser.parse_args()
    model, eps = brittle.load_model("hf:facebook/detr-resnet-50").requires_grad_(False), arguments.eps
    path = arguments.data / "coco_val_50/instances_val2017.json"
    # The first pass pays for imports and for reading the weights.
    model(torch.zeros(1, 3, arguments.size, arguments.size))
    for effort in arguments.efforts:
        start_time, out = time.process_time(), arguments.out and arguments.out / effort
        result = brittle.audit(
            model,
            path,
            eps,
            effort=effort,
            limit=arguments.limit,
            size=arguments.size,
            device="cpu",
            out=out,
            overwrite=True,
        )
        task, cost = result.task, result.record.cost
        print(
            f"{effort}: mAP {task.clean.map:.1%} to {task.robust.map:.1%}, recall {task.clean.recall:.1%} to "
            f"{task.robust.recall:.1%}, {cost.forward + cost.backward} passes, "
            f"{time.process_time() - start_time:.0f} CPU s, reliable {result.reliable}",
            flush=True,
        )
        print("  " + ", ".join(f"{each.id} {each.forward + each.backward}" for each in result.record.stages))
    request = TaskRequest(
        "object-detection", model, path, torch.device("cpu"), 0, arguments.limit, arguments.size,
        None, None, False, {"threshold": None},
    )  # fmt: skip
    with TASKS[request.task](request) as (context, task, _):
        criterion, x = task.criterion, context.images.read_images(0, len(context.images))
        start_time = time.process_time()
        adversarial = run_training_loss_pgd(model, x, criterion, eps)
        seconds = time.process_time() - start_time
        detections = criterion.output_format.postprocess(context.classifier.compute_logits(adversarial))
    recall = criterion.match_detections(detections)[0][criterion.is_target].double().mean()
    print(
        f"PGD: mAP {compute_mean_ap(criterion, detections)[0]:.1%}, recall {recall:.1%}, "
        f"{2 * PGD_STEPS * len(x)} passes, {seconds:.0f} CPU s"
    )


if __name__ == "__main__":
    main()
