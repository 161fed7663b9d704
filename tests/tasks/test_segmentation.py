"""Segmentation audits of per-pixel linear models, against closed-form answers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn
from torchvision import models

import brittle
from brittle.cli.app import run
from brittle.core.errors import InputError
from brittle.models.onnx.export import export_onnx
from brittle.report.gate import Gate
from brittle.runtime import context

EPS = 0.06


def build_case(class_count, image_count=12):
    generator, model = torch.Generator().manual_seed(class_count), nn.Conv2d(3, class_count, 1)
    with torch.no_grad():
        model.weight.copy_(4 * torch.randn(model.weight.shape, generator=generator))
        model.bias.copy_(-model.weight.sum((1, 2, 3)) / 2)
        x = torch.randint(256, (image_count, 3, 8, 10), generator=generator) / 255
        return SimpleNamespace(model=model.eval(), x=x, masks=model(x).argmax(1))


def find_robust_pixels(case, eps):
    """Each pixel is its own linear classifier, whose worst case for a class is a corner of its box."""
    weights, masks = case.model.weight.detach()[..., 0, 0], case.masks.clamp(max=len(case.model.bias) - 1)
    slopes = weights - weights[masks][..., None, :]
    corners = (case.x.permute(0, 2, 3, 1)[..., None, :] + eps * slopes.sign()).clamp(0, 1)
    margins = (slopes * corners).sum(-1) + case.model.bias - case.model.bias[masks][..., None]
    return (margins <= 0).all(-1) & (masks == case.masks)


def save_directory(case, directory, scale=1):
    for name, arrays in (("images", case.x.permute(0, 2, 3, 1) * 255), ("masks", case.masks * scale)):
        (directory / name).mkdir(parents=True)
        for index, array in enumerate(arrays):
            Image.fromarray(array.round().byte().numpy()).save(directory / name / f"{index:02}.png")
    return directory


@pytest.mark.parametrize("class_count", [2, 4])
def test_pixel_accuracy_is_exact_at_every_radius(class_count):
    case = build_case(class_count)
    case.masks[:, 0, :3] = 255
    result = brittle.audit(case.model, (case.x, case.masks), [EPS / 2, EPS])
    expected = {eps: int(find_robust_pixels(case, eps).sum()) / (12 * 77) for eps in (EPS / 2, EPS)}
    assert result.reliable
    assert result.clean_accuracy == 1
    assert 0.2 < expected[EPS] < expected[EPS / 2] < 1
    assert result.curves["linf"] == expected
    assert result.robust_accuracy == expected[EPS]


def test_binary_miou_is_exact_and_matches_scikit_learn():
    case = build_case(2)
    worst = case.masks.where(find_robust_pixels(case, EPS), 1 - case.masks)
    expected = jaccard_score(case.masks.flatten(), worst.flatten(), average=None)
    result = brittle.audit(case.model, (case.x, case.masks), EPS)
    assert result.task.robust.iou == pytest.approx(expected)
    assert result.metrics["robust_miou"] == pytest.approx(expected.mean())
    assert np.mean(result.task.robust.contributions) == pytest.approx(expected.mean())


def test_miou_is_lower_than_at_the_points_with_the_fewest_correct_pixels():
    case = build_case(5)
    result = brittle.audit(case.model, (case.x, case.masks), 0.1)
    predicted = case.model(result.adversarial).argmax(1)
    assert (result.adversarial - case.x).abs().max() <= 0.1 + 1e-6
    assert result.task.robust.miou < jaccard_score(case.masks.flatten(), predicted.flatten(), average="macro")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits: {"out": logits, "aux": -logits},
        lambda logits: logits.softmax(1).permute(0, 2, 3, 1),
        lambda logits: logits[:, 1] - logits[:, 0],
        lambda logits: (logits[:, 1:] - logits[:, :1]).sigmoid(),
    ],
)
def test_output_formats_give_the_same_answer(wrap):
    case = build_case(2)
    result = brittle.audit(lambda x: wrap(case.model(x)), (case.x, case.masks), EPS, effort="quick")
    assert result.robust_accuracy == int(find_robust_pixels(case, EPS).sum()) / case.masks.numel()


def test_masked_gradient_is_replaced():
    case = build_case(2, 6)
    result = brittle.audit(lambda x: case.model((x * 255).round() / 255), (case.x, case.masks), 16 / 255)
    assert result.robust_accuracy == int(find_robust_pixels(case, 16 / 255).sum()) / case.masks.numel()
    assert {check.id: check.status for check in result.record.checks}["usable_gradients"] == "handled"


def test_partly_saturated_scores_are_not_reliably_robust():
    case = build_case(2, 1)

    def segment(images):
        logits = case.model(images)
        return (30 * (logits[:, 1] - logits[:, 0])).tanh()

    result = brittle.audit(segment, (case.x, case.masks), EPS, queries=200)
    assert result.robust_accuracy == int(find_robust_pixels(case, EPS).sum()) / case.masks.numel()
    quick = brittle.audit(segment, (case.x, case.masks), EPS, effort="quick")
    assert quick.robust_accuracy > result.robust_accuracy
    assert {check.id: check.status for check in quick.record.checks}["saturation"] == "failed"
    assert not quick.reliable


def test_pixels_outside_the_attackers_mask_are_not_saturated():
    case, scale = build_case(2, 3), (torch.arange(8) < 2)[:, None].expand(8, 10).float()
    assert brittle.audit(case.model, (case.x, case.masks), EPS, scale=scale).reliable


def test_stopped_run_reports_its_finished_images_and_resumes(tmp_path, expire_after_first_shard):
    case = build_case(2, 8)
    arguments, is_robust = (case.model, (case.x, case.masks), EPS), find_robust_pixels(case, EPS)
    stopped = brittle.audit(*arguments, out=tmp_path, time_limit=1000)
    assert not stopped.complete
    assert stopped.robust_accuracy == pytest.approx(float(is_robust[:4].double().mean()))
    resumed = brittle.audit(*arguments, out=tmp_path)
    assert resumed.robust_accuracy == pytest.approx(float(is_robust.double().mean()))
    assert resumed.task == brittle.audit(*arguments).task


def test_attack_on_scores_finds_the_wrong_pixels():
    case = build_case(2, 2)
    result = brittle.audit(case.model, (case.x, case.masks), EPS, access="scores", queries=3000)
    assert result.robust_accuracy == int(find_robust_pixels(case, EPS).sum()) / case.masks.numel()


def test_shards_and_stored_runs_give_the_same_figures(tmp_path, monkeypatch):
    case = build_case(2)
    expected = brittle.audit(case.model, (case.x, case.masks), EPS).task.robust
    monkeypatch.setattr(context, "SHARD_SIZE_RANGE", (4, 4))
    assert brittle.audit(case.model, (case.x, case.masks), EPS, out=tmp_path).task.robust == expected
    assert brittle.load_result(tmp_path).task.robust == expected
    with pytest.raises(InputError, match="overwrite"):
        brittle.audit(case.model, (case.x, 1 - case.masks), EPS, out=tmp_path)


def test_gate_judges_miou_and_each_class():
    case = build_case(4)
    result = brittle.audit(case.model, (case.x, case.masks), EPS)
    robust = result.task.robust
    between = (robust.miou + robust.pixel_accuracy) / 2
    assert robust.miou < between
    assert not Gate(fail_under=between).check(result.record)[1].passed
    assert Gate(fail_under=robust.miou, min_class_accuracy=min(robust.iou)).check(result.record)[-1].passed
    assert not Gate(min_class_accuracy=min(robust.iou) + 0.001).check(result.record)[1].passed


def test_command_audits_onnx_on_black_and_white_masks(tmp_path, capsys):
    case = build_case(2)
    export_onnx(case.model, (3, 8, 10), tmp_path / "net.onnx")
    data, output_directory = save_directory(case, tmp_path / "data", 255), tmp_path / "run"
    arguments = ["audit", tmp_path / "net.onnx", data, "--task", "segmentation", "--eps", EPS]
    assert run([*map(str, arguments), "--out", str(output_directory), "--fail-under", "0.99"]) == 1
    assert "mIoU of 100" in capsys.readouterr().out
    record = brittle.load_result(output_directory).record
    assert record.robust_accuracy == int(find_robust_pixels(case, EPS).sum()) / case.masks.numel()
    assert record.task.previews[0].adversarial.uri in (output_directory / "report.html").read_text()


@pytest.mark.parametrize("resize_mode", ["squash", "letterbox"])
def test_coco_polygons_follow_images_of_different_sizes(tmp_path, resize_mode):
    content = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "Aeroplane"}]}
    for index, (width, height) in enumerate([(64, 32), (32, 64)]):
        pixels = np.zeros((height, width), np.uint8)
        pixels[8:24, 16:32] = 255
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        content["images"].append({"id": index, "file_name": f"{index}.png"})
        shape = {"bbox": [16, 8, 16, 16], "segmentation": [[16, 8, 32, 8, 32, 24, 16, 24]]}
        content["annotations"].append({"image_id": index, "category_id": 7, **shape})
    (tmp_path / "instances.json").write_text(json.dumps(content))
    model = brittle.load_model(
        lambda x: torch.cat([2 * x - 1, 1 - 2 * x], 1),
        classes=["airplane", "background"],
        resize_mode=resize_mode,
    )
    task = brittle.audit(model, tmp_path, 0, task="segmentation", size=32).task
    assert task.clean.miou == 1
    assert task.pixel_counts == {"squash": [256, 1792], "letterbox": [128, 896]}[resize_mode]


def test_transformers_directory_needs_no_task(tmp_path):
    transformers = pytest.importorskip("transformers")
    blocks = {
        "depths": [1],
        "sr_ratios": [1],
        "hidden_sizes": [8],
        "num_attention_heads": [1],
        "mlp_ratios": [1],
    }
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, patch_sizes=[3], strides=[2], decoder_hidden_size=8, num_labels=3, **blocks
    )
    network = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 8, "width": 10})
    for part in (network, processor):
        part.save_pretrained(tmp_path / "model")
    case = build_case(3, 3)
    outputs = network(**processor(list((case.x * 255).round().byte()), return_tensors="pt"))
    case.masks = torch.stack(processor.post_process_semantic_segmentation(outputs, [(8, 10)] * 3))
    result = brittle.audit(tmp_path / "model", save_directory(case, tmp_path / "data"), 0.2, effort="quick")
    assert result.robust_accuracy < result.clean_accuracy == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda case: {"data": (case.x, case.masks + 3)}, "class 3, which is no output"),
        (lambda case: {"data": (case.x, case.masks[:, :4])}, "one integer class for each pixel"),
        (lambda case: {"data": (case.x, case.masks * 0 - 100)}, "is void"),
        (lambda case: {"data": case.x, "task": "segmentation"}, "no annotations"),
        (lambda case: {"model": lambda x: case.model(x).argmax(1)}, "before the argmax"),
        (lambda case: {"model": lambda x: case.model(x).mean((2, 3))}, "classes, height, width"),
        (lambda case: {"model": lambda x: case.model(x + torch.randn_like(x))}, "random outputs"),
        (lambda case: {"access": "labels"}, "label-only"),
    ],
)
def test_invalid_input_is_refused(change, message):
    case = build_case(2)
    with pytest.raises(InputError, match=message):
        brittle.audit(**{"model": case.model, "data": (case.x, case.masks), "eps": EPS} | change(case))


def test_swapped_classes_make_the_audit_unreliable():
    case = build_case(2)
    assert not brittle.audit(case.model, (case.x, 1 - case.masks), EPS, effort="quick").reliable


def test_torchvision_segmenter_loads_by_name_and_is_refused_without_normalisation(tmp_path):
    network = models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None).eval()
    nn.init.uniform_(network.classifier.cbr[1].weight)
    for layer in network.backbone["0"]:
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    model = brittle.load_model("torchvision:lraspp_mobilenet_v3_large", weights=tmp_path / "weights.pt")
    assert (model.spec.class_names[15], model.spec.size) == ("person", (520, 520))
    assert model.normalisation.mean == (0.485, 0.456, 0.406)
    case = build_case(2, 2)
    with pytest.raises(InputError, match="expects normalised input"):
        brittle.audit(network, (case.x, case.masks), EPS)
