"""The module that recipes train: any model that an audit accepts, as a function from images to logits."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from brittle.core.masked_logits import find_masked_logits
from brittle.models.checkpointing import disable_checkpointing
from brittle.models.diagnostics import has_gradient
from brittle.models.frozen_scope import FrozenModelScope
from brittle.models.interception import call_with_forced_gradient
from brittle.models.logits import infer_logit_conversion
from brittle.models.output_converter import EmbeddingConverter, OutputConverter
from brittle.models.preparation import select_test_images
from brittle.models.stateless_call import infer_stateless_call

# A masked logit is raised to this far below the others, where its probability is still negligible.
MASKED_LOGIT_GAP = 30.0


class LogitAdapter(nn.Module):
    """Calls `model` as `prepare_model` does, but without freezing it.

    With `output_indices`, each of those outputs is a binary problem, and the shape is (N, 2, outputs).
    """

    _output_indices: Tensor | None

    def __init__(
        self,
        model: nn.Module,
        sample: Tensor,
        converter: OutputConverter | None = None,
        output_indices: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.model, images = model.eval(), select_test_images(sample, sample.device)
        self.register_buffer(
            "_output_indices", torch.tensor(output_indices) if output_indices else None, persistent=False
        )
        scope = FrozenModelScope(sample.device)
        for module in model.modules():
            scope.state.add_module(module)
        with torch.no_grad(), disable_checkpointing():
            self._call = infer_stateless_call(
                converter.wrap_model(model) if converter else model, images, scope
            )
            # Embeddings are not normalised here, so that training also preserves their scale.
            converter = OutputConverter() if isinstance(converter, EmbeddingConverter) else converter
            self._build_function = (
                converter.infer_conversion(self._call, images[:2])
                if converter
                else infer_logit_conversion(self._call, images[:2], None)
            )
            compute_logits = self._build_function(self._call)
            self._has_masked_logits = bool(find_masked_logits(compute_logits(images.clone())).any())
            self._forces_gradient = not has_gradient(compute_logits, images[:1])

    def forward(self, images: Tensor) -> Tensor:
        compute_logits = self._build_function(replace(self._call, device=images.device))
        with disable_checkpointing():
            # Clone, because the model may modify its input in place.
            if self._forces_gradient and torch.is_grad_enabled():
                logits = call_with_forced_gradient(compute_logits, images.clone())
            else:
                logits = compute_logits(images.clone())
        if self._output_indices is not None:
            return pad(logits.index_select(1, self._output_indices)[:, None], (0, 0, 1, 0))
        if not self._has_masked_logits:
            return logits
        # Losses such as the KL divergence are NaN for infinite logits.
        is_masked = find_masked_logits(logits)
        min_logits = logits.detach().masked_fill(is_masked, torch.inf).amin(1, keepdim=True)
        return logits.where(~is_masked, min_logits - MASKED_LOGIT_GAP)
