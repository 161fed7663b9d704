"""The search model: a faster rewrite of a model with smoothed gradients, never used by the verifier."""

from brittle.models.search.bpda import build_bpda_approximations
from brittle.models.search.builder import (
    GradientApproximation,
    build_search_model,
    configure_eot,
    get_search_function,
    is_long_search,
    optimize_for_search,
)
from brittle.models.search.fitted_scores import fit_score_head
from brittle.models.search.pixel_curve import (
    PixelCurve,
    approximate_expected_curve,
    estimate_pixel_curve,
    measure_pixel_curve,
)
from brittle.models.search.recording import estimate_batch_size
from brittle.models.search.relaxation import GraphProperties, Relaxation, inspect_graph
from brittle.models.search.score_tracing import ForwardTrace, trace_forward_pass
from brittle.models.search.stem import enable_fast_stem
from brittle.models.search.straight_through import StraightThrough, loses_gradient
from brittle.models.search.surrogate_scores import (
    build_head_function,
    build_surrogate_scores,
    bypass_purification,
    capture_features,
    is_affine_copy,
)
from brittle.models.search.unrolling import unroll_model

__all__ = [
    "ForwardTrace",
    "GradientApproximation",
    "GraphProperties",
    "PixelCurve",
    "Relaxation",
    "StraightThrough",
    "approximate_expected_curve",
    "build_bpda_approximations",
    "build_head_function",
    "build_search_model",
    "build_surrogate_scores",
    "bypass_purification",
    "capture_features",
    "configure_eot",
    "enable_fast_stem",
    "estimate_batch_size",
    "estimate_pixel_curve",
    "fit_score_head",
    "get_search_function",
    "inspect_graph",
    "is_affine_copy",
    "is_long_search",
    "loses_gradient",
    "measure_pixel_curve",
    "optimize_for_search",
    "trace_forward_pass",
    "unroll_model",
]
