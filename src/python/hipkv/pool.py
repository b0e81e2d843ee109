"""Copying and zeroing pages or rows of all layers at once. Bytes move as they are."""

from __future__ import annotations

from ._arrays import Array
from ._call import run
from .caches import Pool
from .launch import Launch


def copy_pages(
    source: Pool,
    source_pages: Array,
    destination: Pool,
    destination_pages: Array,
    *,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """destination[:, destination_pages[i]] = source[:, source_pages[i]].

    The pools may be the same one. Pairs move in no order.
    """
    run(
        "copy_pages",
        launch,
        source=source,
        destination=destination,
        source_pages=source_pages,
        destination_pages=destination_pages,
        live_count=live_count,
    )


def copy_rows(
    source: Pool,
    source_slots: Array,
    destination: Pool,
    destination_slots: Array,
    *,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """As `copy_pages`, for single rows. The pools may have different page sizes."""
    run(
        "copy_rows",
        launch,
        source=source,
        destination=destination,
        source_slots=source_slots,
        destination_slots=destination_slots,
        live_count=live_count,
    )


def zero_pages(
    pool: Pool,
    pages: Array,
    *,
    live_count: Array | None = None,
    launch: Launch | None = None,
) -> None:
    """pool[:, pages[i]] = 0."""
    run("zero_pages", launch, pool=pool, pages=pages, live_count=live_count)
