"""Summarize a Dask collection."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from marglik.errors import InputError
from marglik.families.summaries.row_reader import DataSelection, RowReader, make_no_data_error
from marglik.families.summaries.summary import Summary, merge_summaries, summarize_observations

if TYPE_CHECKING:
    from marglik.families.family import Family


def summarize_partitions(data: Any, family: Family, selection: DataSelection) -> Summary:
    """Summarize each partition on its worker, so that only summaries are transferred."""
    import dask

    if not all(
        isinstance(argument, str | None) for argument in (selection.weights, selection.upper)
    ):
        raise InputError("With Dask, weights and upper must name columns of a frame.")
    blocks = data.to_delayed()
    if isinstance(blocks, np.ndarray):
        if sum(size != 1 for size in data.shape) > 1:
            raise InputError(f"The data must be one column, but the shape is {data.shape}.")
        blocks = blocks.ravel()
    task = dask.delayed(_summarize_partition)
    settings = dask.delayed(_PartitionSettings(family, selection), traverse=False)
    tasks = [task(block, settings, index) for index, block in enumerate(blocks)]
    results = dask.compute(*tasks)
    summaries = [summary for summary, _ in results if summary is not None]
    n_missing = sum(count for _, count in results)
    if not summaries:
        raise make_no_data_error(n_missing)
    return replace(merge_summaries(summaries), n_missing=n_missing)


@dataclass(frozen=True, slots=True)
class _PartitionSettings:
    family: "Family"
    selection: DataSelection


def _summarize_partition(
    block: Any, settings: _PartitionSettings, index: int
) -> tuple[Summary | None, int]:
    rows = RowReader(block, settings.selection, settings.family.discrete, is_partition=True)
    try:
        summaries = (
            [summarize_observations(chunk, settings.family) for chunk in rows] if len(block) else []
        )
    except InputError as error:
        raise InputError(f"In partition {index}: {error}") from None
    return (
        replace(merge_summaries(summaries), column=rows.column) if summaries else None
    ), rows.n_missing
