"""A constant matrix that multiplies batches of columns, stored sparsely if most of its entries are zero."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

# Above this fraction of nonzero entries, a dense product is the faster one.
MAX_SPARSE_DENSITY = 0.25
# With fewer columns than this, a dense product is up to five times faster on a CPU if it is transposed.
MIN_WIDE_BATCH_SIZE = 16


@dataclass(frozen=True)
class SparseMatrix:
    # The dense matrix, or else the nonzero entries in row-major order.
    values: Tensor
    # For a sparse matrix: each entry's column, and the index of each row's first entry.
    columns: Tensor | None = None
    offsets: Tensor | None = None

    @staticmethod
    def build_with_transpose(
        rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
    ) -> tuple["SparseMatrix", "SparseMatrix"]:
        """Return the matrix with `values` at distinct positions (`rows`, `columns`), and its transpose."""
        if len(values) > MAX_SPARSE_DENSITY * shape[0] * shape[1]:
            dense = values.new_zeros(shape).index_put_((rows, columns), values)
            return SparseMatrix(dense), SparseMatrix(dense.T)
        return _compress_rows(rows, columns, values, shape[0]), _compress_rows(
            columns, rows, values, shape[1]
        )

    def map_values(self, function: Callable[[Tensor], Tensor]) -> "SparseMatrix":
        """Apply an elementwise `function` that maps zero to zero."""
        return replace(self, values=function(self.values))

    def multiply(self, batch: Tensor) -> Tensor:
        if self.columns is None:
            return (
                self.values @ batch if batch.shape[1] >= MIN_WIDE_BATCH_SIZE else (batch.T @ self.values.T).T
            )
        # On a CPU this is up to three times faster than a product with a `torch.sparse` tensor.
        return F.embedding_bag(
            self.columns, batch.contiguous(), self.offsets, mode="sum", per_sample_weights=self.values
        )

    def add_product(self, batch: Tensor, total: Tensor) -> None:
        """Add the product with `batch` to the first rows of `total`."""
        product = self.multiply(batch)
        total[: len(product)].add_(product)


def _compress_rows(rows: Tensor, columns: Tensor, values: Tensor, row_count: int) -> SparseMatrix:
    rows, order = rows.int().sort(stable=True)
    row_indices = torch.arange(row_count, dtype=torch.int32, device=rows.device)
    return SparseMatrix(values[order], columns[order].int(), torch.searchsorted(rows, row_indices).int())
