"""Read the rows of CSV, whatever its separator, and wherever its header stands."""

import csv
import itertools
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from pathlib import Path

from vllm_ext_ascend.corpora.text import MAX_RECORD, take, too_long
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.logs import logger

_HEAD = 50  # The header is among this many lines,
_WIDTH = 4096  # and its separator shows within this many characters.
_TITLE_LINES = 3  # It takes more evidence to leave out more lines than this.
_VALUES, _SHORT = 4096, 80  # How many recent values are kept, of fewer than how many characters.
_QUOTE = 'quote the cell and double each " within it, or save the table as JSON Lines'
NO_HEADER = "add a line that names the columns, or call them column_1, column_2 and so on"


def column_name(name: object) -> str:
    """Return the spelling under which `Input Text `, `input-text` and `input_text` are one."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def split(line: str, mark: str = "") -> list[str]:
    """Return the cells of a line that are not empty."""
    mark = mark or _separator([line])
    reader = csv.reader([line[:_WIDTH]], delimiter=mark, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, []) if cell.strip()]


def read_rows(
    path: Path, lines: Iterator[str], known: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's place and cells. The `known` names help to find the header."""
    head = list(take(itertools.islice(lines, _HEAD), MAX_RECORD))
    if not any(map(split, head)):
        return
    mark = _separator(head, known)
    numbered = {name for name in known if re.fullmatch(r"column_\d+", name)}
    headless = numbered and not any(numbered.intersection(_names(line, mark)) for line in head)
    top = 0 if headless else _header(path, head, mark, known)
    if any(map(split, head[:top])):
        logger.warning(f"{path}, line {top + 1}, is read as the header; all above it is left out")
    rows = _rows(path, head[top:], lines, mark, top)
    first = next(rows, ("", []))
    names = [column_name(f"column {n}" if headless else x) for n, x in enumerate(first[1], 1)]
    if twice := [name for name in known if names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}; rename one")
    for place, cells in itertools.chain([first] if headless else [], rows):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{place}, has {len(cells)} cells, but the table has {len(names)} columns; put "
                f"quotes around text that holds {mark!r}"
            )
        row = itertools.zip_longest(names, cells, fillvalue="")
        yield place, {name: cell.strip() for name, cell in row if name}


def _header(path: Path, head: Sequence[str], mark: str, known: Collection[str]) -> int:
    """Return the first line that has the table's width, unless that is clearly a title."""
    rows = [_names(line, mark) for line in head]
    named = [len(set(row).intersection(known)) for row in rows]
    best = max(range(len(head)), key=lambda n: (named[n], len(rows[n]) > 1, bool(rows[n])))
    lone = [n for n in range(best) if named[n] == len(rows[n]) == named[best] == 1]
    if lone and not all(len(row) > 1 for row in rows[best:] if row):
        best = lone[0]  # One column, some of whose texts have a comma.
    width = len(rows[best])

    def is_row(line: str) -> bool:
        """A title has fewer cells, or prose's spaces: after its commas, or between its words."""
        if width == 1:
            return len(line.split()) == 1 and not re.match(r"sep=|#", line) and bool(split(line))
        prose = mark == "," and not re.search(r",[^\s,]", line) and ", " not in head[best]
        return sum(bool(cell.strip()) for cell in line.split(mark)) >= width and not prose

    # A known name may also be a value further down, as `question` is in a column of labels.
    above = [n for n in range(best) if is_row(head[n])]
    set_apart = best and not rows[best - 1] and all(rows[best : best + 2])
    titles = sum(map(bool, rows[:best])) if width == 1 else len(above)
    if bool(set_apart) + (named[best] > 1) < bool(above) + (titles > _TITLE_LINES):
        best = next(iter(above), next(n for n, row in enumerate(rows) if row))
    header, words = rows[best], max(cell.count("_") + 1 for cell in rows[best])
    repeats = sum(any(map(str.__eq__, row, header)) for row in rows[best:] if row != header)
    like_data = repeats > (words < 3) if named[best] else repeats or words > 3
    if like_data and (named[best] < 2 or above):
        raise InputError(
            f"{path} seems to have no header, since line {best + 1} is like a row of data; "
            f"{NO_HEADER}"
        )
    return best


def _names(line: str, mark: str) -> list[str]:
    return [column_name(cell) for cell in split(line, mark)]


def _separator(lines: Sequence[str], known: Collection[str] = ()) -> str:
    """Take the one that parts two known names, or else the one that most lines have."""
    bare = _unquoted(line[:_WIDTH] for line in lines)

    def evidence(mark: str) -> tuple[bool, float]:
        named = any(len(set(_names(line, mark)).intersection(known)) > 1 for line in lines)
        # Prose has commas too, with a space after each.
        weights = (
            0.6 if mark == "," and x.count(",") == x.count(", ") else 1 for x in bare if mark in x
        )
        return named, sum(weights) or -(mark != ",")

    return max("\t|;,", key=evidence)


def _unquoted(lines: Iterable[str]) -> list[str]:
    return re.sub(r'"[^"]*"?', "", "".join(lines)).splitlines()


def _rows(
    path: Path, head: Sequence[str], rest: Iterable[str], mark: str, top: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row that is not empty, the first line's too."""
    taken: list[str] = []  # The lines of the row that is being read.
    number, size, width, warned = top + 1, 0, 0, False
    gap = f"{mark} " if f"{mark} " in head[0] else mark
    values = deque((x for line in _unquoted(head[1:]) for x in _placed(line.split(mark))), _VALUES)

    def measured() -> Iterator[str]:
        nonlocal size
        for line in itertools.chain(head, rest):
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
        try:
            rows, fault = [next(reader)], ""
        except StopIteration:
            return
        except csv.Error as error:
            rows, fault = [[]], str(error)
        place, lines = f"{path}, line {number}", [line for line in taken if line.strip()]
        values.extend(_placed(rows[0]) if width else ())
        if width == 1 and len(taken) == 1 and len(rows[0]) != 1:
            rows = [taken[:]]  # A single column is typed without quotes around its commas.
        # Spreadsheets quote the cells of TSV, but most other programs write them as they are.
        elif mark == "\t" and (len(taken) > 1 or len(rows[0]) < width) and all(map(whole, lines)):
            rows = [line.split(mark) for line in taken]
            if len(taken) > 1 and not (fault or warned):
                said = "read as separate rows; if they are one, save the table as CSV"
                logger.warning(f"{place}, opens a quote of {len(taken)} lines, {said}")
                warned = True
        elif fault or (width > 1 and len(lines) > 1 and _are_rows(lines, rows[0], gap, values)):
            cause = fault or f"it would join {len(lines)} rows"
            raise InputError(f"{place}, has a stray quote ({cause}); {_QUOTE}")
        for offset, cells in enumerate(rows):
            if any(cell.strip() for cell in cells):
                width = width or len(cells)
                yield f"{path}, line {number + offset}", cells
        number, size = number + len(taken), 0
        taken.clear()


def _are_rows(lines: Sequence[str], cells: Sequence[str], mark: str, values: Container) -> bool:
    """Whether a quote would swallow a value of other rows, or lines with no look of prose."""
    if any(line.count(mark) + 1 < len(cells) for line in lines):
        return False
    prose = re.compile(rf"{re.escape(mark)}\s|\d,\d{{3}}")
    rows = [x.split(mark) for x in lines if x.count(mark) < len(cells) and not prose.search(x)]
    lost = Counter(x for row in rows for x in _placed(row)) - Counter(_placed(cells))
    return any(x in values for x in lost) or len(rows) == len(lines) > 2


def _placed(cells: Iterable[str]) -> list[tuple[int, str]]:
    return [(n, cell.strip()) for n, cell in enumerate(cells) if 0 < len(cell.strip()) < _SHORT]
