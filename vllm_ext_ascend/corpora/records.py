"""Read records from JSON Lines, a JSON array, CSV or Parquet, as people save them."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_ext_ascend.corpora import tables
from vllm_ext_ascend.corpora.json_values import read_values
from vllm_ext_ascend.corpora.tables import column_name
from vllm_ext_ascend.corpora.text import MAX_RECORD, NotTextError, read_lines, too_long
from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.logs import logger

FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
}
_UNREAD = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".arrow")
_REMARK = re.compile(r'[\s,;|"]*$|sep=|#.|```')  # An empty row, or what an export adds.
VALUE = "value"  # The column of a JSON value that is not an object.


@dataclass(frozen=True)
class Record:
    place: str  # Such as "train.csv, line 3", for messages.
    fields: dict[str, Any]  # By `column_name`. CSV gives strings, and "" for an empty cell.
    in_csv: bool = False

    def column(self, names: Sequence[str], fix: str) -> str:
        """Return the first of `names` that the record has."""
        for name in map(column_name, names):
            if name in self.fields:
                return name
        raise self.lacks_columns(f", but no {' or '.join(names)}; {fix}")

    def lacks_columns(self, cause: str) -> InputError:
        names = ", ".join(name[:40] for name in itertools.islice(self.fields, 12))
        hint = f". If the table has no header, {tables.NO_HEADER}" if self.in_csv else ""
        held = f"the columns {names}" if names else "no columns"
        return InputError(f"{self.place}, has {held}{cause}{hint}")


class File:
    """A file's format, which is JSON, CSV, Parquet or text, and its content. Read it once."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
        if unread := [suffix for suffix in suffixes if suffix in _UNREAD]:
            raise NotTextError(f"{path} is a {unread[0]} file; unpack it or save it as CSV or text")
        self.format = next((FORMATS[s] for s in reversed(suffixes) if s in FORMATS), "text")
        self.lines: Iterator[str] = iter(())
        if self.format != "Parquet":
            lines = read_lines(path, encoding)
            blank, first = next(((n, x) for n, x in enumerate(lines) if x.strip()), (0, ""))
            self.lines = itertools.chain(
                itertools.repeat("\n", blank), filter(None, [first]), lines
            )
            if self.format != "text" and first.startswith("```"):  # Copied with its code fence.
                self.lines = ("\n" if line.startswith("```") else line for line in self.lines)
            # A pipe has no suffix, and JSON Lines are often saved as .txt.
            if re.match(r'\s*(\[\s*)?\{\s*"', first):
                self.format = "JSON"

    def records(self, known: Collection[str]) -> Iterator[Record]:
        """Yield each record. The columns that the caller could use, `known`, find the header."""
        known = {column_name(name) for name in known}
        if self.format == "Parquet":
            rows = _read_parquet(self.path)
        elif self.format == "JSON":
            rows = _unwrapped(read_values(self.path, self.lines), known)
        else:
            rows = tables.read_rows(self.path, self.lines, known)
        for place, row in rows:
            fields = row if isinstance(row, dict) else {VALUE: row}
            named = {column_name(name): value for name, value in fields.items()}
            yield Record(place, named, self.format in ("CSV", "text"))


def read_list(path: Path, names: Sequence[str], encoding: str | None = None) -> list[str]:
    """Read one word a line, a JSON array, or a table's column that has one of `names`."""
    file = File(path, encoding)
    if file.format in ("CSV", "text"):
        lines = list(file.lines)
        file.lines = iter(lines)
        if not _has_header(path, lines, names):
            if file.format == "text":
                return [line.strip() for line in lines if line.strip()]
            rows = list(map(tables.split, lines))
            if any(len(row) > 1 for row in rows):
                raise InputError(f"{path} has several columns; head one of them with {names[0]}")
            return [row[0] for row in rows if row]
    fix = "rename the column to read"
    values = (r.fields[r.column([*names, VALUE], fix)] for r in file.records(names))
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [text for item in items if item is not None and (text := str(item).strip())]


def _has_header(path: Path, lines: Sequence[str], names: Sequence[str]) -> bool:
    """A lone name is a header only above every item. A title is several words, set apart."""
    known = {column_name(name) for name in names}
    for index, line in enumerate(lines[:50]):
        row = [column_name(cell) for cell in tables.split(line)]
        if known.isdisjoint(row):
            continue
        if len(row) > 1:
            return True
        above = {n: text for n, text in enumerate(lines[:index]) if not _REMARK.match(text)}
        header = index - 1 not in above and all(len(text.split()) > 1 for text in above.values())
        said = "the header; if it is an item, move it down" if header else "an item, not a header"
        logger.warning(f"{path}, line {index + 1}, has {row[0]!r}, which is read as {said}")
        if header:
            return True
    return False


def _unwrapped(values: Iterator[tuple[str, Any]], known: set[str]) -> Iterator[tuple[str, Any]]:
    """Open an object such as {"version": 1, "data": [...]}, if it is all that the file holds."""
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and isinstance(whole := head[0][1], dict):
        lists = [(name, value) for name, value in whole.items() if isinstance(value, list)]
        if len(lists) == 1 and known.isdisjoint(map(column_name, whole)):
            name, items = lists[0]
            head = [(f"{head[0][0]}, {name}[{n}]", item) for n, item in enumerate(items)]
    yield from itertools.chain(head, values)


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            number = 1
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if group.total_byte_size > 4 * MAX_RECORD * max(group.num_rows, 1):
                    raise too_long(f"{path}, from row {number}")
                for batch in file.iter_batches(16, [index], use_threads=False):
                    for row in range(len(batch)):
                        place, record = f"{path}, row {number}", batch.slice(row, 1)
                        if record.nbytes > MAX_RECORD:
                            raise too_long(place)
                        yield place, record.to_pylist()[0]
                        number += 1
    except (pyarrow.ArrowException, OSError) as error:
        cause = first_line(error)
        raise InputError(f"cannot read {path} as Parquet ({cause}); copy it again") from error
