"""Read the rows of CSV, whatever its separator, and wherever its header stands."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from vllm_ext_ascend.corpora.text import MAX_RECORD, too_long
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger

_HEAD = 50  # The header is among this many lines,
_WIDTH = 4096  # and its separator shows within this many characters.
_QUOTE = 'quote the cell, and double each " within it'


def column_name(name: object) -> str:
    """Return the spelling under which `Input Text `, `input-text` and `input_text` are one."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def split(line: str) -> list[str]:
    """Return the cells of a line that are not empty."""
    reader = csv.reader([line[:_WIDTH]], delimiter=_separator(line), skipinitialspace=True)
    return [cell.strip() for cell in next(reader, []) if cell.strip()]


def read_rows(
    path: Path, lines: Iterator[str], known: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's place and cells. The header is the line with the most `known` names."""
    head = list(_take_head(lines))

    def rank(index: int) -> tuple[int, bool, bool]:
        names = {column_name(cell) for cell in split(head[index])}
        return len(names.intersection(known)), len(names) > 1, bool(names)

    if not head:
        return
    top = max(range(len(head)), key=rank)
    if any(map(split, head[:top])):
        logger.warning(f"{path}, line {top + 1}, is read as the header; all above it is left out")
    mark = _separator(head[top])
    rows = _rows(path, itertools.chain(head[top:], lines), mark, top)
    names = [column_name(cell) for cell in next(rows, ("", []))[1]]
    if twice := [name for name in known if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}; rename one")
    for place, cells in rows:
        if len(names) == 1:  # A single column is typed without quotes around its commas.
            cells = [mark.join(cells)]
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{place}, has {len(cells)} cells, but the header has {len(names)}; put quotes "
                f"around text that holds {mark!r}"
            )
        row = itertools.zip_longest(names, cells, fillvalue="")
        yield place, {name: cell.strip() for name, cell in row if name}


def _take_head(lines: Iterator[str]) -> Iterator[str]:
    for line in itertools.islice(lines, _HEAD):
        yield line
        if len(line) > MAX_RECORD // _HEAD:
            return


def _separator(line: str) -> str:
    """Take only the separator from the sniffer, which errs about quotes."""
    try:
        return csv.Sniffer().sniff(line[:_WIDTH], ",;\t|").delimiter
    except csv.Error:  # One column.
        return ","


def _rows(path: Path, lines: Iterable[str], mark: str, top: int) -> Iterator[tuple[str, list[str]]]:
    """Yield each row that is not empty, the header first."""
    taken: list[str] = []  # The lines of the row that is being read.
    number, size, width, warned, tabs = top + 1, 0, 0, False, mark == "\t"

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_RECORD:
                raise too_long(f"{path}, line {number}")
            taken.append(line)
            yield line.rstrip(" \n") + "\n" if line.rstrip(" \n").endswith('"') else line

    def whole(line: str) -> bool:
        """Whether the line would be a row by itself, if quotes meant nothing."""
        return line[0] != mark and line.rstrip().count(mark) < width <= line.count(mark) + 1

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    reader = csv.reader(measured(), delimiter=mark, skipinitialspace=True, strict=True)
    while True:
        place, fault, doubt = f"{path}, line {number}", None, ""
        try:
            rows = [next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            rows, fault = [[]], error
        # Spreadsheets quote the cells of TSV, but most other programs write them as they are.
        joined = len(taken) > 1
        if tabs and (joined or len(rows[0]) < width) and all(map(whole, filter(str.strip, taken))):
            rows = [line.split(mark) for line in taken]
            doubt = "separate rows; if they are one, save the table as CSV"
        elif fault:
            raise InputError(f"{place}, has a stray quote ({fault}); {_QUOTE}") from fault
        # Prose has commas of its own, so it takes more lines of CSV to raise a doubt.
        elif joined and sum(map(whole, taken)) > max(len(taken) / 2, 1 if tabs else 2):
            doubt = f"one row; if they are several, {_QUOTE}"
        if joined and doubt and not fault and not warned:
            logger.warning(f"{place}, opens a quote of {len(taken)} lines, read as {doubt}")
            warned = True
        for offset, cells in enumerate(rows):
            if any(cell.strip() for cell in cells):
                width = width or len(cells)
                yield f"{path}, line {number + offset}", cells
        number, size = number + len(taken), 0
        taken.clear()
