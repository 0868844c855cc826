"""A design reduced to sufficient statistics, which all its submodels share."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices, as_array
from marglik.regression_models.design_matrix import DesignMatrix
from marglik.regression_models.factorization import (
    COLLINEARITY_TOLERANCE,
    EXACT_FIT_MESSAGE,
    factorize_design,
    normalize_columns,
)
from marglik.regression_models.formula import format_term
from marglik.regression_models.mixed.components import Component, build_columns, choose_blocks
from marglik.regression_models.mixed.identification import (
    ColumnGroup,
    make_saturation_error,
    require_identified_groups,
)
from marglik.regression_models.mixed.statistics import compute_statistics


class MixedDesign:
    """The dense columns are the intercept, the unblocked components, the covariates and y.

    The covariates and y are centred and have unit norm.

    Raises `InputError` if a term is not identified, or the response is fitted exactly.
    """

    def __init__(
        self, design: DesignMatrix, components: Sequence[Component], response: Array
    ) -> None:
        self.fixed_design, self.components, self.row_count = design, components, len(response)
        blocks = choose_blocks(components, design)
        self.blocked_indices = list(blocks.members) if blocks else []
        dense = {i: c for i, c in enumerate(components) if i not in self.blocked_indices}
        covariate_terms = {
            column: part.term_index
            for part in design.parts
            if part.has_covariate
            for column in part.columns
        }
        self.covariate_columns = np.array(list(covariate_terms), dtype=np.intp)
        self.covariate_terms = np.array(list(covariate_terms.values()), dtype=np.intp)
        # For each dense column except y, its component; -1 for the intercept and the covariates.
        widths = [1, *(c.column_count for c in dense.values()), len(covariate_terms)]
        self.column_owners: Indices = np.repeat([-1, *dense, -1], widths)
        self.covariate_offset = sum(widths[:-1])

        covariates = design.matrix[:, self.covariate_columns]
        if not isinstance(covariates, np.ndarray) and 2 * covariates.nnz >= np.prod(
            covariates.shape
        ):
            covariates = covariates.toarray()
        names = tuple(design.names[column] for column in covariate_terms)
        self.covariates = factorize_design(replace(design, matrix=covariates, names=names))
        unit_response, (self.response_mean,), (self.response_norm,) = normalize_columns(
            response[:, None], np.array(["The response"], object)
        )
        codings = [(), *(component.get_dense_codings() for component in dense.values())]

        def build_dense(rows: Indices) -> Array:
            values = covariates[rows]
            values = values if isinstance(values, np.ndarray) else values.toarray()
            unit_covariates = (values - self.covariates.means) / self.covariates.norms
            factor_columns = [build_columns(coding, rows) for coding in codings]
            return np.hstack([*factor_columns, unit_covariates, unit_response[rows]])

        self.residual_factor, self.blocks = compute_statistics(build_dense, len(response), blocks)
        self.unexplained = self._check_identification()

    def _check_identification(self) -> float:
        """Raise for a term that the data cannot identify. Return the full model's 1 − R²."""
        total_factor, block_rank = self.residual_factor, 0
        if self.blocks is not None:
            projections = self.blocks.projections.reshape(len(total_factor), -1).T
            stacked = np.vstack([total_factor, projections])
            total_factor, block_rank = as_array(np.linalg.qr(stacked, mode="r")), self.blocks.rank
        norms = np.maximum(np.linalg.norm(total_factor, axis=0), 1e-100)
        total_factor, residual_factor = total_factor / norms, self.residual_factor / norms
        left_vectors, singular_values, _ = np.linalg.svd(residual_factor[:, :-1])
        dense_rank = int((singular_values > COLLINEARITY_TOLERANCE).sum())
        groups = self._list_column_groups()

        def compute_rank(selected: Collection[ColumnGroup]) -> int:
            columns = [0, *(column for group in selected for column in group.columns)]
            has_blocks = any(not group.columns for group in selected)
            matrix = (residual_factor if has_blocks else total_factor)[:, columns]
            rank = np.linalg.matrix_rank(matrix, COLLINEARITY_TOLERANCE)
            return int(rank) + block_rank * has_blocks

        blocks_span_intercept = np.abs(residual_factor[:, 0]).max() < COLLINEARITY_TOLERANCE
        if dense_rank + blocks_span_intercept < len(singular_values):
            require_identified_groups(groups, compute_rank)
        if dense_rank + block_rank >= self.row_count:
            raise make_saturation_error(groups, self.row_count)
        residual_norm = np.linalg.norm(residual_factor[:, -1] @ left_vectors[:, dense_rank:])
        offsets = np.append(
            self.covariates.means / self.covariates.norms, self.response_mean / self.response_norm
        )
        if residual_norm < 1e-11 + 3e-16 * math.sqrt(self.row_count) * np.abs(offsets).sum():
            raise InputError(EXACT_FIT_MESSAGE)
        return float(residual_norm**2)

    def _list_column_groups(self) -> list[ColumnGroup]:
        parts = {part: index for index, c in enumerate(self.components) if (part := c.part)}
        groups = []
        for part in self.fixed_design.parts:
            if part in parts:
                columns = np.flatnonzero(self.column_owners == parts[part])
            else:
                is_in_part = np.isin(self.covariate_columns, part.columns)
                columns = self.covariate_offset + np.flatnonzero(is_in_part)
            groups.append(ColumnGroup(format_term(part.nodes), columns.tolist(), set(part.nodes)))
        return groups + [
            ColumnGroup(component.name, np.flatnonzero(self.column_owners == index).tolist(), None)
            for index, component in enumerate(self.components)
            if component.part is None
        ]
