"""Read tables from workbooks: xlsx, xls and ods."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, BinaryIO
from xml.etree.ElementTree import ParseError, fromstring

from marglik.errors import InputError
from marglik.tables.blocks import RowBlock, TableFile
from marglik.tables.cells import UNCALCULATED, is_quantity
from marglik.tables.grid import Grid, has_content
from marglik.tables.header import SAMPLE_ROWS
from marglik.tables.options import TableOptions

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

MAX_UNPACKED_BYTES = 2**30
MAX_CELLS = 20_000_000
# A formula with no value. The cached value of a text formula (t="str") may be empty.
_UNCALCULATED_CELL = re.compile(
    rb'<c r="([A-Z]{1,3})(\d+)"(?![^>]*t="str")[^>/]*><f\b[^>]*(?:/>|>[^<]*</f>)'
    rb"(?:<v ?/>|<v></v>)?</c>"
)


def open_workbook(file: BinaryIO, options: TableOptions) -> TableFile:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        has_merged_cells = "mimetype" not in _list_zip_members(file)  # the reader has none for ods
        book = CalamineWorkbook.from_filelike(file)
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        candidate_names = (
            names if options.sheet is None else [_find_sheet(book.sheet_names, options.sheet)]
        )
        sheets = (
            book.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
            for name in candidate_names
        )
        # A cover sheet holds no numbers.
        sheet = next(
            (s for s in sheets if options.sheet or len(names) == 1 or _has_numbers(s)), None
        )
        if sheet is None or sheet.start is None:
            raise InputError("It has no numbers, or the sheet is empty. Choose one with --sheet.")
        content: Sequence[Sequence[object]] = (
            _unmerge_cells(sheet) if has_merged_cells else sheet.to_python()
        )
        content = _mark_cells(content, sheet.start, _find_uncalculated(file, sheet.name))
        cells = enumerate(content, sheet.start[0] + 1)
    # zipfile raises RuntimeError for a password, and KeyError for an absent member.
    except (CalamineError, zipfile.BadZipFile, RuntimeError, KeyError, ParseError) as error:
        raise InputError(
            f"It cannot be read as a workbook ({error}). Save it again as xlsx or CSV, "
            "with no password."
        ) from error
    texts = (
        (row, [_format_cell(cell, options.decimal) for cell in values]) for row, values in cells
    )
    rows = [row for row in texts if has_content(row[1])]
    grid = Grid(rows, options, None, "row")
    if options.sheet is None and len(names) > 1:
        listed = ", ".join(map(repr, names))
        grid.notes.append(f"Read sheet {sheet.name!r} of {listed}; --sheet chooses another.")

    def iter_blocks(column_indices: Sequence[int]) -> Iterator[RowBlock]:
        yield grid.parse_block(rows, column_indices, is_last=True)

    return TableFile(grid.header.names, grid.header.numeric, iter_blocks, "row", grid.notes)


def _find_uncalculated(file: BinaryIO, sheet_name: str) -> list[tuple[int, int]]:
    """Return the zero-based (row, column) of each xlsx formula that has no cached value."""
    if not zipfile.is_zipfile(file):
        return []
    with zipfile.ZipFile(file) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return []
        sheets = fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        attributes = next((s.attrib for s in sheets if s.get("name") == sheet_name), {})
        identifiers = [value for key, value in attributes.items() if key.endswith("}id")]
        relations = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = [r.attrib["Target"] for r in relations if r.get("Id") in identifiers]
        paths = [target[1:] if target.startswith("/") else f"xl/{target}" for target in targets]
        cells = [cell for path in paths for cell in _UNCALCULATED_CELL.findall(archive.read(path))]
    return [(int(row) - 1, _count_extent_cells([(column, b"1")]) - 1) for column, row in cells]


def _mark_cells(
    content: Sequence[Sequence[object]], origin: tuple[int, int], cells: Sequence[tuple[int, int]]
) -> Sequence[Sequence[object]]:
    """Write UNCALCULATED into `cells` of `content`, whose top left cell is at `origin`."""
    if not cells:
        return content
    rows, width = [list(row) for row in content], len(content[0])
    for row, column in cells:
        i, j = row - origin[0], column - origin[1]
        if i >= 0 and 0 <= j < width:
            rows += [[""] * width for _ in range(i + 1 - len(rows))]
            rows[i][j] = UNCALCULATED
    return rows


def _has_numbers(sheet: CalamineSheet) -> bool:
    rows = sheet.to_python(nrows=SAMPLE_ROWS)
    texts = ([str(cell).strip() for cell in row] for row in rows)
    min_row_count = 2 if sheet.height > 2 else 1  # one number may be a cover's year
    return sum(any(map(is_quantity, row)) for row in texts) >= min_row_count


def _unmerge_cells(sheet: CalamineSheet) -> list[list[object]]:
    """Return the cells, repeating each vertically merged label in all of its rows."""
    cells: list[list[object]] = [list(row) for row in sheet.to_python()]
    top, left = sheet.start or (0, 0)
    for (first, column), (last, last_column) in sheet.merged_cell_ranges or ():
        i, j = first - top, column - left
        is_inside = 0 <= i < len(cells) and 0 <= j < len(cells[i])
        if is_inside and column == last_column and isinstance(cells[i][j], str):
            for row in cells[i + 1 : last - top + 1]:
                row[j] = cells[i][j]
    return cells


def _list_zip_members(file: BinaryIO) -> list[str]:
    """Return the member names of a zipped workbook. Raise if it exceeds a size limit."""
    names = []
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError("It unpacks to over 1 GiB, the limit. Save it as CSV or Parquet.")
            names = archive.namelist()
            for name in names:
                if name.startswith("xl/worksheets/sheet"):
                    _check_extent(archive, name)
    file.seek(0)
    return names


def _check_extent(archive: zipfile.ZipFile, name: str) -> None:
    """Raise if the sheet spans over `MAX_CELLS`: the reader allocates its bounding box."""
    with archive.open(name) as member:
        declared = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(4096))
    if declared and _count_extent_cells([(declared[1], declared[2])]) <= MAX_CELLS:
        return
    # Formatting alone also widens the declared range, so look at the cells that have content.
    filled = re.findall(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^>/]*>', archive.read(name))
    if filled and _count_extent_cells(filled) > MAX_CELLS:
        raise InputError(
            f"A sheet spans over {MAX_CELLS:,} cells, the limit. Delete any stray cell far from "
            "the table, or save the table as CSV."
        )


def _count_extent_cells(corners: Sequence[tuple[bytes, bytes]]) -> int:
    letters = max({column for column, _ in corners}, key=lambda column: (len(column), column))
    width = reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)
    return width * max(int(row) for _, row in corners)


def _find_sheet(names: Sequence[str], requested_name: str) -> str:
    for name in names:
        if name.strip().casefold() == str(requested_name).strip().casefold():
            return name
    if str(requested_name).isdecimal() and 1 <= int(requested_name) <= len(names):
        return names[int(requested_name) - 1]
    raise InputError(
        f"It has no sheet {requested_name!r}. Its sheets are {', '.join(map(repr, names))}."
    )


def _format_cell(cell: object, decimal: str | None) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal or ".")
    return str(cell)
