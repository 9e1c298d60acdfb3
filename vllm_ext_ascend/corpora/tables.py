"""Read the rows of CSV, whatever its separator, and wherever its header stands."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from vllm_ext_ascend.corpora.text import MAX_RECORD, too_long
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger

_HEAD = 50  # The header is among this many lines,
_WIDTH = 4096  # and its separator shows within this many characters.
_TITLE_LINES = 3  # It takes more evidence to leave out more lines than this.
_VALUES, _SHORT = 4096, 80  # How many values are remembered, of fewer than how many characters.
_Cell = tuple[int, str]  # A column's number, and a value.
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
    """Yield each row's place and cells. The `known` names help to find the header."""
    head = list(_take_head(lines))
    if not any(map(split, head)):
        return
    top = _header(path, head, known)
    if any(map(split, head[:top])):
        logger.warning(f"{path}, line {top + 1}, is read as the header; all above it is left out")
    mark = _separator(head[top])
    unquoted = re.sub(r'"[^"]*"?', "", "".join(head[top + 1 :])).splitlines()
    values = {cell for line in unquoted for cell in _placed(line, mark)}
    rows = _rows(path, itertools.chain(head[top:], lines), mark, top, values)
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


def _header(path: Path, head: Sequence[str], known: Collection[str]) -> int:
    """Return the first line that has the table's width, unless that is clearly a title."""
    rows = [[column_name(cell) for cell in split(line)] for line in head]
    named = [len(set(row).intersection(known)) for row in rows]
    best = max(range(len(head)), key=lambda n: (named[n], len(rows[n]) > 1, bool(rows[n])))
    mark, width = _separator(head[best]), len(rows[best])

    def is_row(line: str) -> bool:
        """A title has fewer cells, or prose's spaces: after its commas, or between its words."""
        cells = [cell for cell in line.split(mark) if cell.strip()]
        if width == 1:
            return len(line.split()) == 1 and not re.match(r"sep=|#", line) and bool(split(line))
        spaced = all(cell[0] == " " for cell in cells[1:]) and f"{mark} " not in head[best]
        return len(cells) >= width and not (spaced and mark == ",")

    # A known name may also be a value further down, as `question` is in a column of labels.
    above = [n for n in range(best) if is_row(head[n])]
    set_apart = best and not rows[best - 1] and all(rows[best : best + 2])
    titles = sum(map(bool, rows[:best])) if width == 1 else len(above)
    evidence = bool(set_apart) + (named[best] > 1)
    if evidence < bool(above) + (titles > _TITLE_LINES):
        best = next(iter(above), next(n for n, row in enumerate(rows) if row))
    below = {cell for row in rows[best + 1 :] for cell in enumerate(row)}
    like_data = any(cell in below or cell[1].count("_") > 2 for cell in enumerate(rows[best]))
    if like_data and not named[best]:
        raise InputError(
            f"{path} seems to have no header, since line {best + 1} is like a row of data; add a "
            "line above it that names the columns, such as text and label, or give their names"
        )
    return best


def _placed(line: str, mark: str) -> list[_Cell]:
    """Return a line's cells as if quotes meant nothing."""
    return list(enumerate(cell.strip() for cell in line.split(mark)))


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


def _rows(
    path: Path, lines: Iterable[str], mark: str, top: int, values: set[_Cell]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row that is not empty, the header first. `values` are other rows' cells."""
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
        elif joined and width > 1 and (swallowed := _swallowed(taken, rows[0], mark) & values):
            raise InputError(
                f"{place}, has a stray quote, which would join {len(taken)} lines and lose the "
                f"value {min(swallowed)[1]!r}; {_QUOTE}"
            )
        # Prose has commas of its own, so it takes more lines of CSV to raise a doubt.
        elif joined and sum(map(whole, taken)) > max(len(taken) / 2, 1 if tabs else 2):
            doubt = f"one row; if they are several, {_QUOTE}"
        if joined and doubt and not fault and not warned:
            logger.warning(f"{place}, opens a quote of {len(taken)} lines, read as {doubt}")
            warned = True
        for offset, cells in enumerate(rows):
            if any(cell.strip() for cell in cells):
                if width and len(values) < _VALUES:
                    values.update(cell for cell in enumerate(cells) if len(cell[1]) < _SHORT)
                width = width or len(cells)
                yield f"{path}, line {number + offset}", cells
        number, size = number + len(taken), 0
        taken.clear()


def _swallowed(lines: Sequence[str], cells: Sequence[str], mark: str) -> set[_Cell]:
    """Return the cells that a row's lines would have by themselves, but that the row lacks."""
    rows = [_placed(line, mark) for line in lines if line.strip()]
    whole = Counter(cell for row in rows if len(row) == len(cells) for cell in row if cell[1])
    own = Counter(enumerate(cell.strip() for cell in cells))
    # A cell of prose has lines with too few separators to be rows.
    return set(whole - own) if all(len(row) >= len(cells) for row in rows) else set()
