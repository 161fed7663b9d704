"""The adaptive attack on the MMD test."""

import torch

import brittle


def test_adaptive_sets_pass_where_minimum_norm_sets_are_flagged():
    # Every nearest example lies on one hyperplane, so plain sets have far too little spread along its normal.
    generator = torch.Generator().manual_seed(0)
    x = 0.5 + 0.03 * torch.randn(400, 1, 4, 4, generator=generator)
    x[:, 0, 0, 0] += 0.12 * (torch.arange(400) % 2 * 2 - 1)

    def model(images):
        return (images[:, 0, 0, :1] - 0.5) * images.new_tensor([-50.0, 50.0])

    y = model(x).argmax(1)
    result = brittle.detect(model, (x[:300], y[:300]), "mmd", (x[300:], y[300:]), limit=50, transfer=False)[
        "mmd"
    ]
    flagged = {test.attack: test.flagged for test in result.set_tests}
    assert flagged["Adaptive"] < 0.2 < 0.8 < flagged["C&W"]
    assert result.set_attack.wins == 50
    assert 1 < result.set_attack.ratio < 2
