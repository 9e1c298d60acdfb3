"""Tables and lists, as people save them."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.corpora.records import File, read_list
from vllm_ext_ascend.errors import InputError

ROWS = [{"text": 'a, "b"; c\nd', "label": "x"}, {"text": "it's é", "label": "y"}]
CSV = 'text,label\n"a, ""b""; c\nd",x\nit\'s é,y\n'
LIMIT = 16 * 2**20


def separated(separator):
    return (
        CSV.replace(",x", f"{separator}x")
        .replace(",y", f"{separator}y")
        .replace(",l", f"{separator}l")
    )


def read(path):
    return [record.fields for record in File(path).records(["text", "label"])]


TABLES = {
    "plain.csv": CSV,
    "semicolons.csv": separated(";"),
    "tabs.txt": separated("\t"),
    "pipes.csv": separated("|"),
    "spaces.csv": separated(", "),
    "excel.csv": ("sep=;\n" + separated(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": separated("\t").encode("utf-16"),
    "ansi.csv": CSV.encode("cp1252"),
    "title.csv": "Each text, with its label\nExported,today\n,\n" + CSV,
    "empty-rows.csv": CSV.replace("x\n", "x\n\n,\n") + ",\n \n",
    "header.CSV": CSV.replace("text,label", '"Text ","LABEL"'),
    "trailing.csv": CSV.replace("label\n", "label,\n").replace("x\n", "x,\n"),
    "packed.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(save, name):
    assert read(save(TABLES[name], name)) == ROWS


@pytest.mark.parametrize(
    "texts",
    [
        ['"Open', "between", 'a 12"', "after"],
        ['"Hello," she said', "after"],
        ['"Open', '"again', "after"],
        ["before", '"never closed', "after"],
    ],
)
@pytest.mark.parametrize("layout", ["{text}\t{label}\n", "{label}\t{text}\n\n"])
def test_tsv_without_quoting(save, texts, layout):
    rows = [{"text": text, "label": "x"} for text in texts]
    content = "".join(layout.format(**row) for row in [{"text": "text", "label": "label"}, *rows])
    assert read(save(content, "a.tsv")) == rows


def test_a_quote_joins_no_cells_of_tsv(save):
    assert read(save('text\tlabel\n"a\tb"\n', "a.tsv")) == [{"text": '"a', "label": 'b"'}]


@pytest.mark.parametrize("columns", [["text", "label"], ["label", "text"]])
def test_tsv_with_quoting(save, caplog, columns):
    texts = ['"Hello," she said', "a\tb", "a\n\nb", "def f():\n\treturn 1"]
    rows, file = [{"text": text, "label": "x"} for text in texts], io.StringIO()
    writer = csv.DictWriter(file, columns, dialect="excel-tab")
    writer.writeheader()
    writer.writerows(rows)
    assert read(save(file.getvalue(), "a.tsv")) == rows
    assert not caplog.text


DOUBTFUL = "text,label\n" + '"a,x\nb,y\nc",z\n' * 2


def test_a_doubtful_quote_in_tsv_is_named_once(save, caplog):
    assert len(read(save(DOUBTFUL.replace(",", "\t"), "a.csv"))) == 6
    (message,) = caplog.messages
    assert "line 2, opens a quote of 3 lines, read as separate rows" in message


def test_a_doubtful_quote_in_csv_is_refused(save):
    with pytest.raises(InputError, match=r"line 2, has a stray quote \(it would join 3 rows"):
        read(save(DOUBTFUL, "a.csv"))


@pytest.mark.parametrize("text", ["Well, hello\nSo, it came\nThanks", "Well, x\nThanks"])
def test_lines_of_prose_are_one_cell(save, caplog, text):
    assert read(save(f'text,label\n"{text}",x\n', "a.csv")) == [{"text": text, "label": "x"}]
    assert not caplog.text


@pytest.mark.parametrize("before", [0, 3])
def test_a_stray_quote_late_in_a_table_that_is_sorted_by_label(save, before):
    rows = [f"text {n},class {n // 100}\n" for n in range(9000 + before)]
    rows += ['"Great,class 90\n', 'only 12",class 90\n']
    with pytest.raises(InputError, match=f"line {9002 + before}, has a stray quote"):
        read(save("".join(["text,label\n", *rows]), "a.csv"))


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS * 20), path, row_group_size=17)
    assert read(path) == ROWS * 20
    rows = [*ROWS * 20, {"text": "a" * (LIMIT + 1)}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    with pytest.raises(InputError, match="row 41, has a record of more than"):
        read(path)


@given(
    st.lists(st.fixed_dictionaries({"text": st.text(), "label": st.floats(0, 1e30)}), max_size=4),
    st.sampled_from([None, 0, 2]),
)
def test_any_array_reads_as_json_does(tmp_path_factory, rows, indent):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps(rows, indent=indent))
    assert read(path) == rows


def test_an_array_on_one_line_may_pass_the_limit_of_a_record(save):
    rows = [{"text": "é" * 2**16, "label": n} for n in range(100)]
    assert read(save(json.dumps(rows), "a.json")) == rows


BAD = {
    "cells.csv": (lambda: "text,label\na,x\nb,c,y\n", "line 3, has 3 cells"),
    "quote.csv": (lambda: 'Title\n\ntext,label\n"a,x\nb,y\n', "line 4, has a stray quote"),
    "twice.csv": (lambda: "text,Text\na,b\n", "two columns named text"),
    "cut.jsonl": (lambda: '{"text": "a"}\n\n{"text": "b', "line 3, is not a whole JSON record"),
    "cut.json": (lambda: '[{"text": "a"},\n', "never closes"),
    "deep.json": (lambda: '{"text": ' + "[" * 10**6, "nested more than 100 deep"),
    "nested.json": (lambda: '{"a":' * 101 + "1" + "}" * 101, "nested more than 100 deep"),
    "long.jsonl": (lambda: '{}\n{"text": "' + "a" * 4 * LIMIT, "line 2, has a record of more"),
    "long.csv": (lambda: 'text\n"' + ("a" * 999 + "\n") * 17000, "line 2, has a record of more"),
    "book.xlsx": (lambda: "PK", "save it as CSV"),
    "cut.parquet": (lambda: "PAR1", "cannot read .* as Parquet"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_tables(save, name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=message):
        read(save(content(), name))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("yes\n\n no \n", "a.txt"),
        ("label\nyes\nno", "a.txt"),
        ("Label\r\nyes\r\nno\r\n".encode("utf-16"), "a.txt"),
        ("My labels\n\nlabel\nyes\nno", "a.txt"),
        ("sep=,\nlabel\nyes\nno", "a.csv"),
        ("# Exported today\nlabel\nyes\nno", "a.csv"),
        ("```csv\nlabel\nyes\nno\n```", "a.csv"),
        ('"yes",\n"no",\n', "a.csv"),
        ("id;label\n1;yes\n;\n2;no\n", "a.csv"),
        ('["yes", "no"]', "a.json"),
        ('{"label": ["yes", "no"]}', "a.json"),
        ('{"label": "yes"}\n{"label": "no"}', "a.jsonl"),
    ],
)
def test_lists(save, content, name):
    assert read_list(save(content, name), ["label"]) == ["yes", "no"]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("above", [["yes", "no", ""], ["yes", "##"], ["yes"], ["not sure"]])
def test_no_header_is_guessed_below_an_item(save, name, above):
    lines = [*above, "label", "maybe"]
    assert read_list(save("\n".join(lines), name), ["label"]) == list(filter(None, lines))


def test_what_stands_above_a_header_is_not_dropped_silently(save, caplog):
    assert read(save(f",\n\n{CSV}", "a.csv")) == ROWS
    assert not caplog.text
    assert read(save(f"Title\n\n{CSV}", "a.csv")) == ROWS
    assert "line 3, is read as the header; all above it is left out" in caplog.text


def test_a_plain_list_keeps_every_line(save):
    assert read_list(save('"\n,\n[\nlabel\n'), ["label"]) == ['"', ",", "[", "label"]


SENTENCES = ["It is late", "We are home", "How are you", "Is it one", "Why", "It is two"]
KINDS = ["statement", "statement", "question", "question", "question", "statement"]


@pytest.mark.parametrize("first", range(len(KINDS)))
@pytest.mark.parametrize("layout", ["{},{}\n", "{1};{0}\n", "{}\t{}\n\n", "{}, {}\n"])
def test_a_value_that_is_a_known_name_is_not_the_header(save, layout, first):
    rows = list(zip(SENTENCES, KINDS, strict=True))[first:]
    content = "".join(layout.format(*row) for row in [("sentence", "type"), *rows])
    records = File(save(content, "a.csv")).records(["text", "question", "answer"])
    assert [(r.fields["sentence"], r.fields["type"]) for r in records] == rows


def test_nor_in_a_single_column(save):
    words = ["apple", "text", "pear"]
    assert read(save("\n".join(["word", *words]), "a.csv")) == [{"word": word} for word in words]


@pytest.mark.parametrize(
    "title",
    ["Reviews, March\n", "Exported,today\n\n", "Reviews,,\nby the shop,,\n", "sep=,\n", "a;b\n"],
)
def test_a_title_above_a_header_with_one_known_name(save, title):
    assert read(save(f"{title}id,text\n1,a\n", "a.csv")) == [{"id": "1", "text": "a"}]


@pytest.mark.parametrize(
    "content",
    [
        "ham\tSee you\nspam\tWin now\nham\tOK\n",
        "What a very fine day,good\nAwful,bad\n",
        "The first of many lines\nThe second\n",
        "a,x\nb,y\nc,x\nd,y\ne,x\ntext,label\nf,x\n",
    ],
)
def test_a_table_with_no_header_loses_no_row(save, content):
    with pytest.raises(InputError, match="no header, since line 1 is like a row of data; add a"):
        read(save(content, "a.csv"))


@pytest.mark.parametrize("between", [[], [("fine", "good")], [("so, so", "bad")]], ids=len)
@pytest.mark.parametrize("layout", ["{},{}\n", "{1};{0}\n", "{}, {}\n"])
@pytest.mark.parametrize("late", [0, 60])
def test_stray_quotes_join_no_labelled_rows(save, layout, between, late):
    usual = [("nice", "good"), ("poor", "bad")]
    rows = [*usual * late, ('"Great', "good"), *between, ('only 12"', "bad"), *usual]
    content = "".join(layout.format(*row) for row in [("text", "label"), *rows])
    with pytest.raises(InputError, match=f"line {2 + 2 * late}, has a stray quote"):
        read(save(content, "a.csv"))


@given(st.lists(st.text("ab ,\n", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6))
def test_what_csv_writes_is_read_back(tmp_path_factory, texts):
    rows = [{"text": text, "label": f"class {n % 2}"} for n, text in enumerate(texts)]
    with (path := tmp_path_factory.getbasetemp() / "written.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["text", "label"])
        writer.writeheader()
        writer.writerows(rows)
    assert read(path) == rows


def test_a_long_preamble_is_left_out_if_it_is_set_apart(save):
    preamble = "".join(f"{key},{n}\n" for n, key in enumerate("abcde"))
    assert read(save(f"{preamble}\n{CSV}", "a.csv")) == ROWS


@pytest.mark.parametrize("first", range(len(KINDS) - 2))
@pytest.mark.parametrize("layout", ["{1}\t{0}, then\n", "{1},{0}\n", "{1};{0}\n\n"])
def test_a_table_with_no_header_is_refused_until_its_columns_are_named(save, layout, first):
    rows = list(zip(SENTENCES, KINDS, strict=True))[first:]
    path = save("".join(layout.format(*row) for row in rows), "a.csv")
    with pytest.raises(InputError, match=r"no header.* column_1, column_2"):
        list(Corpus([path]))
    texts = [text + ", then" * ("then" in layout) for text, _ in rows]
    assert list(Corpus([path], ["column_2"])) == texts


def test_numbered_columns_may_be_a_header(save):
    path = save("Column 1,Column 2\nx,a\n", "a.csv")
    assert list(Corpus([path], ["column_2"])) == ["a"]


@pytest.mark.parametrize("text", ["Well, thanks", "Well, label", "a|b; c", '"Hello," she said'])
def test_a_single_column_keeps_its_text(save, text):
    assert read(save(f"text\n{text}\nb\n", "a.csv")) == [{"text": text}, {"text": "b"}]


def test_a_comma_in_a_row_of_tsv_does_not_make_it_the_header(save):
    path = save("sentence\ttype\nYes\tstatement\nWell,\tquestion\n", "a.tsv")
    records = File(path).records(["text", "question"])
    assert [record.fields["sentence"] for record in records] == ["Yes", "Well,"]
