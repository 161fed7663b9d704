"""Object-detection audits of a grid detector with linear scores, and of small library detectors."""

import json
import warnings
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d, box_convert, nms

import brittle
from brittle.cli.app import run
from brittle.core.errors import InputError
from brittle.core.patch_threat import ViewDistribution
from brittle.models.frozen_batch_norm import find_frozen_batch_norms, use_batch_norm_function
from brittle.models.onnx.export import export_onnx
from brittle.models.search.recording import CallRecorder
from brittle.models.soft_attention import SoftAttentionMode
from brittle.physical.object_patch import ObjectPatch
from brittle.report.gate import Gate
from brittle.runtime import context

EPS = 0.03
NAMES = ["cat", "dog"]


class GridDetector(nn.Module):
    """YOLO's raw output for 3×3 cells of 4×4 pixels. Each cell has two almost equal candidates."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 2, 4, 4)
        weights = torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        self.head.weight.data = torch.cat([weights, -weights])
        self.head.bias.data = -self.head.weight.data.sum((1, 2, 3)) / 2 - 1
        self.register_buffer(
            "boxes", torch.tensor([[2.0 + i % 3 * 4, 2 + i // 3 * 4, 4, 4] for i in range(9)]).T
        )

    def forward(self, images):
        logits = self.head(images).flatten(2)
        boxes = torch.cat([self.boxes, self.boxes + 0.1], 1).expand(images.shape[0], -1, -1)
        return torch.cat([boxes, torch.cat([logits, logits - 0.1], 2).sigmoid()], 1)


@pytest.fixture
def case():
    model = GridDetector().eval().requires_grad_(False)
    x = torch.randint(20, 236, (8, 3, 12, 12), generator=torch.Generator().manual_seed(1)) / 255
    # Its scores are all below the threshold, so it has no objects.
    x[0] = 128 / 255
    logits, corners = model.head(x).flatten(2), box_convert(model.boxes.T, "cxcywh", "xyxy")
    pairs = [(image > 0).nonzero().T for image in logits]
    targets = [{"boxes": corners[cells], "labels": labels} for labels, cells in pairs]
    return SimpleNamespace(model=model, x=x, logits=logits, targets=targets)


def count_survivors(case, eps):
    return (case.logits > eps * case.model.head.weight[0].abs().sum()).sum((1, 2)).tolist()


def save_yolo_directory(case, directory):
    for name in ("images", "labels"):
        (directory / name / "val").mkdir(parents=True)
    for index, (image, target) in enumerate(zip(case.x, case.targets, strict=True)):
        pixels = (image.permute(1, 2, 0) * 255).round().byte().numpy()
        Image.fromarray(pixels).save(directory / f"images/val/{index}.png")
        boxes = (box_convert(target["boxes"], "xyxy", "cxcywh") / 12).tolist()
        # The file's classes are in another order than the model's.
        lines = [
            " ".join(map(str, [1 - int(label), *box]))
            for label, box in zip(target["labels"], boxes, strict=True)
        ]
        if lines:
            (directory / f"labels/val/{index}.txt").write_text("\ufeff" + "\r\n\r\n".join(lines))
    (directory / "data.yaml").write_text("val: images/val\nnames: [Dog, Cat]\n")
    return directory / "data.yaml"


def test_recall_is_exact_at_every_radius(case):
    result = brittle.audit(case.model, (case.x, case.targets), [EPS / 2, EPS])
    assert result.reliable
    assert [each.detected_counts for each in result.task.curve] == [
        count_survivors(case, e) for e in (EPS / 2, EPS)
    ]
    assert 0 < result.robust_accuracy == sum(count_survivors(case, EPS)) / sum(result.task.object_counts) < 1
    assert (result.clean_accuracy, result.task.clean.false_detections) == (1, 0)
    assert result.task.robust.size_recall == [result.robust_accuracy, None, None]


def test_image_without_objects_gets_a_false_detection_in_every_cell(case):
    def detect(images):
        # The second image is far from grey, and keeps its predictions.
        is_grey = (images - 0.5).abs().amax((1, 2, 3)) < 0.1
        return case.model(images).where(is_grey[:, None, None], case.model(case.x[1:2]))

    task = brittle.audit(detect, (case.x[:2], case.targets[:2]), EPS, effort="quick").task
    assert task.object_counts[0] == 0
    assert task.robust.false_detections == 9 / 2


def test_map_keeps_falling_after_every_object_is_hidden(case):
    result = brittle.audit(case.model, (case.x, case.targets), 0.3)
    assert result.robust_accuracy == 0
    assert result.metrics["clean_map"] == pytest.approx(1)
    assert result.metrics["robust_map"] < 0.01


def test_objects_with_opposite_gradients_are_hidden_separately():
    def detect(images):
        shift = 20 * (images.mean((1, 2, 3)) - 0.5)
        boxes = torch.tensor([[2.0, 8], [2, 8], [4, 4], [4, 4]]).expand(len(images), -1, -1)
        return torch.cat([boxes, torch.stack([1 + shift, 1.5 - shift], 1)[:, None].sigmoid()], 1)

    target = {"boxes": [[0, 0, 4, 4], [6, 6, 10, 10]], "labels": [0, 0]}
    assert (
        brittle.audit(detect, (torch.full((1, 3, 12, 12), 0.5), [target]), 0.1, queries=100).robust_accuracy
        == 0
    )


@pytest.mark.parametrize("logit_scale", [1, 8])
def test_large_logits_do_not_divert_the_search_to_the_boxes(logit_scale):
    def detect(images):
        # Brightness moves the box too little to matter, and against the direction that lowers the score.
        brightness = images.mean((1, 2, 3)).view(-1, 1, 1) - 0.5
        boxes = torch.tensor([0.55, 0.5, 0.5, 0.5]) + brightness * torch.tensor([0.2, 0, 0, 0])
        return {"pred_boxes": boxes, "pred_logits": logit_scale * (2 + 30 * brightness)}

    data = (torch.full((1, 3, 12, 12), 0.5), [{"boxes": [[3, 3, 9, 9]], "labels": [0]}])
    result = brittle.audit(detect, data, 0.1, effort="quick")
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def test_saturated_scores_make_the_audit_unreliable(case):
    def detect(images):
        # The boxes keep a gradient, so the image as a whole has one.
        rows = case.model(images)
        boxes = rows[:, :4] + images.mean((1, 2, 3)).view(-1, 1, 1) / 10
        return torch.cat([boxes, (1000 * rows[:, 4:].logit(1e-7)).sigmoid()], 1)

    result = brittle.audit(detect, (case.x, case.targets), EPS, effort="quick")
    assert result.robust_accuracy > sum(count_survivors(case, EPS)) / sum(result.task.object_counts)
    assert {check.id: check.status for check in result.record.checks}["saturation"] == "failed"
    assert not result.reliable


def test_stopped_run_reports_its_finished_images_and_resumes(case, tmp_path, expire_after_first_shard):
    arguments, expected = (case.model, (case.x, case.targets), EPS), count_survivors(case, EPS)
    stopped = brittle.audit(*arguments, out=tmp_path, time_limit=1000)
    assert not stopped.complete
    assert stopped.task.robust.detected_counts == expected[:4]
    assert "Recall by size" in (tmp_path / "report.html").read_text(encoding="utf-8")
    resumed = brittle.audit(*arguments, out=tmp_path)
    assert resumed.task.robust.detected_counts == expected
    assert resumed.task == brittle.audit(*arguments).task


@pytest.mark.parametrize("layout", ["objectness", "lists"])
def test_output_formats_give_the_same_answer(case, layout):
    def detect(images):
        rows = case.model(images).mT
        if layout == "objectness":
            return torch.cat([rows[..., :4], rows[..., 4:5] * 0 + 1, rows[..., 4:]], 2), None
        corners, (scores, labels) = box_convert(rows[:, :9, :4], "cxcywh", "xyxy"), rows[:, :9, 4:].max(2)
        return [{"boxes": corners[i], "scores": scores[i], "labels": labels[i]} for i in range(len(rows))]

    result = brittle.audit(detect, (case.x, case.targets), EPS, effort="quick")
    assert result.task.robust.detected_counts == count_survivors(case, EPS)


def test_command_audits_onnx_on_yolo_labels(case, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(context, "SHARD_SIZE_RANGE", (4, 4))
    export_onnx(case.model, (3, 12, 12), tmp_path / "net.onnx")
    data, output_directory = save_yolo_directory(case, tmp_path / "data"), tmp_path / "run"
    arguments = ["audit", tmp_path / "net.onnx", data, "--classes", ",".join(NAMES), "--eps", EPS]
    assert run([*map(str, arguments), "--out", str(output_directory), "--fail-under", "0.99"]) == 1
    assert "finds 100" in capsys.readouterr().out
    record = brittle.load_result(output_directory).record
    assert record.task.robust.detected_counts == count_survivors(case, EPS)
    assert record.task.previews[1].adversarial.uri in (output_directory / "report.html").read_text()
    assert Gate(fail_under=record.task.robust.recall).check(record)[1].passed
    assert not Gate(fail_under=record.task.robust.recall + 0.001).check(record)[1].passed


def export_detector(case, path, convert_rows, output_names):
    """Export with a fixed batch size of 1, as detectors usually are."""

    class ConvertedDetector(GridDetector):
        def forward(self, images):
            return convert_rows(super().forward(images).reshape(1, 6, 18))

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            ConvertedDetector().eval(), (case.x[:1],), path, output_names=output_names, dynamo=False
        )
    return path


def convert_to_queries(rows):
    probabilities = rows[:, 4:].transpose(1, 2)
    return (probabilities / (1 - probabilities)).log(), rows[:, :4].transpose(1, 2) / 12


def convert_to_detections(rows):
    corners = box_convert(rows[0, :4].transpose(0, 1), "cxcywh", "xyxy")
    scores, labels = rows[0, 4:].max(0)
    kept = nms(corners, scores, 0.5)
    return corners[kept], labels[kept], scores[kept]


@pytest.mark.parametrize(
    ("convert_rows", "output_names", "access"),
    [
        (lambda rows: rows, ["output0"], "gradients"),
        (lambda rows: rows, ["output0"], "scores"),
        (convert_to_queries, ["logits", "pred_boxes"], "gradients"),
        (convert_to_queries, ["logits", "pred_boxes"], "scores"),
        (convert_to_detections, ["boxes", "labels", "scores"], "scores"),
    ],
    ids=["yolo", "yolo-scores", "detr", "detr-scores", "suppressed"],
)
def test_onnx_layouts_give_the_same_answer(case, tmp_path, convert_rows, output_names, access):
    path = export_detector(case, tmp_path / "net.onnx", convert_rows, output_names)
    model = brittle.load_model(path, classes=NAMES, gradients=access == "gradients", task="object-detection")
    data = (case.x[1:3], case.targets[1:3])
    result = brittle.audit(model, data, EPS, effort="quick", access=access, queries=4800)
    assert (result.clean_accuracy, result.record.access) == (1, access)
    assert result.task.robust.detected_counts == count_survivors(case, EPS)[1:3]


def test_clean_figures_match_pycocotools_and_the_transformers_processor(tmp_path):
    transformers = pytest.importorskip("transformers")
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    sizes = {
        "d_model": 16,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, num_queries=6, num_labels=3, init_std=0.5, **sizes
    )
    network, processor = transformers.DetrForObjectDetection(config).eval(), transformers.DetrImageProcessor()
    for part in (network, processor):
        part.save_pretrained(tmp_path / "model")
    images, content = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8), {"images": [], "annotations": []}
    with torch.no_grad():
        outputs = network(**processor(list(images), do_resize=False, return_tensors="pt"))
    results = []
    for index, found in enumerate(processor.post_process_object_detection(outputs, 0, [(32, 32)] * 3)):
        Image.fromarray(images[index].permute(1, 2, 0).numpy()).save(tmp_path / f"{index}.png")
        content["images"].append({"id": index, "file_name": f"{index}.png", "width": 32, "height": 32})
        for position, box in enumerate(box_convert(found["boxes"], "xyxy", "xywh").tolist()):
            common = {"image_id": index, "category_id": int(found["labels"][position])}
            results.append({**common, "bbox": box, "score": float(found["scores"][position])})
            if position % 2:
                shape = {"bbox": [*box[:3], box[3] * (0.57 + 0.07 * position)], "area": 1, "id": len(results)}
                content["annotations"].append({**common, **shape, "iscrowd": int(len(results) == 2)})
    content["categories"] = [{"id": index, "name": f"class {index}"} for index in range(3)]
    (path := tmp_path / "instances.json").write_text(json.dumps(content))
    evaluation = COCOeval(truth := COCO(path), truth.loadRes(results), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    task = brittle.audit(tmp_path / "model", path, 0, size=32, threshold=0.01).task
    assert 0 < task.clean.map < 1
    assert [task.clean.map, task.clean.map_50] == pytest.approx(evaluation.stats[:2])
    assert sum(task.object_counts) == 8


@pytest.mark.parametrize("architecture", [detection.RetinaNet, detection.FasterRCNN])
def test_torchvision_detector_is_verified_after_its_own_suppression(architecture):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU())
    backbone.out_channels, anchors = 4, detection.anchor_utils.AnchorGenerator(((12,),), ((1.0,),))
    if architecture is detection.RetinaNet:
        options = {"anchor_generator": anchors, "score_thresh": 0.001}
    else:
        options = {"rpn_anchor_generator": anchors}
    model = architecture(backbone, 2, min_size=32, max_size=32, **options).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(0, 0.5 / parameter[0].numel() ** 0.5 * (parameter.ndim > 1) * 2)
    x = torch.rand(2, 3, 32, 32)
    clean = model(x)
    threshold = float(torch.cat([each["scores"] for each in clean]).median()) + 1e-5
    targets = [{key: values[each["scores"] > threshold] for key, values in each.items()} for each in clean]
    result = brittle.audit(model, (x, targets), 0.1, effort="quick", threshold=threshold)
    assert (result.clean_accuracy, result.task.clean.false_detections) == (1, 0)
    assert result.robust_accuracy < 0.5
    assert all(before["scores"].equal(after["scores"]) for before, after in zip(clean, model(x), strict=True))


@pytest.mark.parametrize(
    ("line", "message"),
    [("0 6 6 4 4", "as fractions"), ("cat 0.5 0.5 0.1 0.1", "class index"), ("2 0.5 0.5 0.1 0.1", "no name")],
)
def test_invalid_yolo_line_is_refused(case, tmp_path, line, message):
    data = save_yolo_directory(case, tmp_path)
    (tmp_path / "labels/val/1.txt").write_text(line)
    with pytest.raises(InputError, match=message):
        brittle.audit(case.model, data, EPS)


def test_unknown_class_name_and_output_format_are_refused(case, tmp_path):
    data = save_yolo_directory(case, tmp_path).rename(tmp_path / "DATA.YAML")
    with pytest.raises(InputError, match="no class named 'Dog'"):
        brittle.audit(brittle.load_model(case.model, classes=["cat", "wolf"]), data, EPS)
    with pytest.raises(InputError, match="no probabilities"):
        brittle.audit(lambda x: case.model(x) - 9, data, EPS)


def test_patch_on_each_object_hides_its_class_on_held_out_images(tmp_path):
    def detect(images):
        # A person in each half is found unless that half has more red than blue. A car is always found.
        redness = (images[:, 0] - images[:, 2]).unflatten(2, (2, -1)).mean((1, 3))
        boxes = torch.tensor([[8.0, 24, 16], [8, 8, 8], [16, 16, 8], [16, 16, 8]])
        people, cars = functional.pad(3 - 60 * redness, (0, 1), value=-9), torch.tensor([-9.0, -9, 3])
        logits = torch.stack([people, cars.expand_as(people)], 1)
        return torch.cat([boxes.expand(len(images), -1, -1), logits.sigmoid()], 1)

    model = brittle.load_model(detect, classes=["person", "car"])
    x = (torch.randint(256, (10, 1, 16, 32)) / 255).expand(-1, 3, -1, -1)
    targets = [{"boxes": [[0, 0, 16, 16], [18, 2, 30, 14]], "labels": [int(i < 2)] * 2} for i in range(10)]
    targets[9] = {"boxes": [[0, 0, 16, 16]], "labels": [0]}
    patch = brittle.physical.Patch(area=0.3, steps=40)
    result = brittle.attack(
        model, (x, targets), patch, task="object-detection", target="person", out=tmp_path
    )
    images, rates = result.record.per_image, {each.name: each.rate for each in result.record.measurements}
    assert images.index == list(range(2, 10))
    assert rates["Grey patch"] == 0
    # The last image's second person has no annotation, and so no patch.
    views = result.record.measurements[0].views
    assert images.successes == [
        views * (is_tested and row < 7) for row, is_tested in enumerate(images.tested)
    ]
    assert "hides every “person”" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_object_patch_covers_the_centre_of_each_box_in_proportion():
    boxes = torch.tensor([[[0, 0, 0.5, 1], [0.5, 0, 0.75, 0.5]], [[0.5, 0, 1, 1], [0, 0, 0, 0]]])
    views = ViewDistribution(shift=0, rotation=0, scale=0, perspective=0, lighting=0, blur=0)
    patch = ObjectPatch(torch.ones(8, 8), view_distribution=views, boxes=boxes, reference_area=0.5)
    expected = torch.zeros(2, 1, 16, 32)
    expected[0, :, 4:12, 4:12] = expected[0, :, 2:6, 18:22] = expected[1, :, 4:12, 20:28] = 1
    rendered = patch.with_view_keys(torch.arange(2)).render_image(0 * expected, torch.ones(2, 1, 8, 8))
    assert torch.allclose(rendered, expected, atol=1e-5)
    assert patch.compute_area_fraction(16, 32) == 0.25


def test_frozen_batch_norm_keeps_its_output_and_is_restored():
    layer, x = FrozenBatchNorm2d(3, eps=0.1), torch.randn(2, 3, 4, 4)
    for buffer in layer.buffers():
        buffer.uniform_(0.5, 2)
    expected = layer(x)
    with use_batch_norm_function(find_frozen_batch_norms([layer])), CallRecorder() as recorder:
        assert torch.allclose(layer(x), expected, atol=1e-5)
    assert recorder.calls[0].function is functional.batch_norm
    assert "forward" not in vars(layer)


def test_soft_attention_keeps_the_output_and_gives_saturated_rows_a_gradient():
    key, value = torch.eye(3)[None].requires_grad_(), torch.randn(1, 3, 3)
    query = torch.tensor([[[900.0, 0, 0], [0.3, 0.1, 0]]], requires_grad=True)
    exact = nn.functional.scaled_dot_product_attention(query, key, value)
    with SoftAttentionMode():
        softened = nn.functional.scaled_dot_product_attention(query, key, value)
    exact_gradient, gradient = (torch.autograd.grad(each.sum(), query)[0][0] for each in (exact, softened))
    assert softened.equal(exact)
    assert not exact_gradient[0].any()
    assert gradient[0].any()
    assert torch.allclose(gradient[1], exact_gradient[1], atol=1e-6)
