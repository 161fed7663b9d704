"""Training for the multi-label and verification tasks."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import brittle
from brittle.cli.app import run
from brittle.core.spec import ModelSpec
from brittle.data import to_data_source
from brittle.models.output_kind import get_declared_task
from brittle.training.splits import split_dataset

pytestmark = pytest.mark.usefixtures("single_checkpoint")


def make_tagged_bars(count=240):
    """Each of three labels is a bright row, independently of the others."""
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(0, 2, (count, 3), generator=generator)
    x = torch.randint(0, 60, (count, 1, 8, 8), generator=generator)
    x[:, 0, 1:7:2] += 195 * y[:, :, None]
    return x / 255, y


def test_multi_hot_labels_train_a_robust_multi_label_network(small_options, tmp_path):
    x, y = make_tagged_bars()
    result = brittle.train((x, y), **small_options | {"epochs": 20}, learning_rate=0.02, out=tmp_path)
    assert (result.record.task, result.audit.task.name, result.robust_accuracy) == (
        "multilabel",
        "multilabel",
        1,
    )
    assert (brittle.load_model(tmp_path)(x) > 0).equal(y.bool())


def test_table_of_tags_names_the_outputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = ["file,tags"]
    for index, (image, flags) in enumerate(zip(*make_tagged_bars(80), strict=True)):
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"{index}.png")
        names = [name for name, flag in zip(("top", "middle", "bottom"), flags, strict=True) if flag]
        rows.append(f"{index}.png,{';'.join(names)}")
    Path("tags.csv").write_text("\n".join(rows))
    flags = "--eps 0.05 --arch small-cnn --epochs 20 --effort quick --class-weights top=2 --json -q"
    assert run(shlex.split(f"train tags.csv --task multilabel {flags} --threshold top=0.3 --out hard")) == 0
    assert brittle.load_result("hard/audit").record.settings.task_options["thresholds"] == [0.5, 0.5, 0.3]
    assert json.loads(capsys.readouterr().out)["regimen"]["class_weights"] == [1, 1, 2]
    x, y = make_tagged_bars()
    assert (brittle.load_model("hard")(x) > 0).equal(y.flip(1).bool())


def test_model_that_returns_sigmoids_is_fine_tuned():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3), nn.Sigmoid())
    options = {"eps": 0.05, "effort": "quick", "learning_rate": 0.1, "epochs": 30, "threshold": 0.4}
    result = brittle.train(
        make_tagged_bars(), "trades", options={"steps": 1, "beta": 1}, model=model, **options
    )
    assert result.record.before.robust_accuracy < 0.3 < 0.9 < result.robust_accuracy
    assert result.audit.record.settings.task_options["thresholds"] == [0.4] * 3
    assert result.record.checkpoints[-1].seeming is None


class FragileEncoder(nn.Module):
    """The top half of an image identifies it. The bottom half is constant, but has large weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.projection = nn.Linear(64, 16, bias=False)
        self.projection.weight.data[:, 32:] *= 10

    def forward(self, images):
        return {"embedding": self.projection(images.flatten(1) - 0.5), "pixels": images}


def make_identities():
    generator = torch.Generator().manual_seed(0)
    y, x = torch.arange(200) // 4, torch.full((200, 1, 8, 8), 0.5)
    x[:, :, :4] = torch.rand(50, 1, 4, 8, generator=generator).round()[y] * 0.9
    x[:, :, :4] += 0.1 * torch.rand(200, 1, 4, 8, generator=generator)
    return x, y


@pytest.mark.parametrize("has_labels", [True, False])
def test_fare_hardens_an_encoder_and_keeps_its_clean_embeddings(has_labels, tmp_path):
    (x, y), encoder = make_identities(), FragileEncoder()
    options = {"eps": 0.05, "effort": "quick", "learning_rate": 0.05, "epochs": 25, "threshold": 0.7}
    result = brittle.train((x, y) if has_labels else x, model=encoder, task="verification", **options)
    assert result.record.recipe == "fare"
    assert result.record.before.robust_accuracy < 0.5 < 0.8 < result.robust_accuracy
    hardened = result.model(x)["embedding"]
    assert torch.cosine_similarity(hardened, encoder(x)["embedding"]).mean() > 0.95
    if has_labels:
        loaded = brittle.load_model(result.save(tmp_path))
        assert loaded(x).allclose(hardened, atol=1e-4)
        assert get_declared_task(loaded) == "verification"


def test_verification_splits_share_no_identity():
    x, y = make_identities()
    images = to_data_source((x, y)).load_images(ModelSpec())
    splits = split_dataset((images, y), None, None, None, 0, by_identity=True)
    identities = [set(split.labels.tolist()) for split in (splits.training, splits.validation, splits.test)]
    assert [len(each) for each in identities] == [34, 8, 8]
    assert len(set.union(*identities)) == 50
