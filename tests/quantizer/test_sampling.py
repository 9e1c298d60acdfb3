"""Calibration and comparison take their text from all of a corpus."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.quantizer.sampling import draw
from vllm_ext_ascend.quantizer.windows import drawn_windows, spread_windows


@pytest.mark.parametrize("choose", [spread_windows, drawn_windows])
def test_the_second_half_of_a_file_gives_half_of_the_windows(tmp_path, choose):
    (path := tmp_path / "a.txt").write_text("one two\n" * 200_000 + "ten net\n" * 200_000)
    tokenizer = tiny_tokenizer()
    windows = choose(Corpus([path]), tokenizer, 64 * 100, 100)
    assert list(map(len, windows)) == [100] * 64
    assert 24 <= sum("ten net" in tokenizer.decode(window) for window in windows) <= 40


def test_a_small_corpus_is_kept_whole_with_its_files_in_turn():
    assert draw(["abcdefghi", "", "XY"], 11) == list("aXbYcdefghi")


def test_a_large_file_does_not_hide_a_small_one():
    drawn = draw(["a" * 50_000, "b" * 100, "c" * 10], 110)
    assert [drawn.count(letter) for letter in "abc"] == [50, 50, 10]


@given(st.lists(st.lists(st.text("ab", min_size=1, max_size=9))), st.integers(1, 200))
def test_a_draw_is_large_enough_and_repeatable(files, characters):
    drawn = draw(files, characters)
    total = sum(len(passage) for file in files for passage in file)
    assert min(total, characters) <= sum(map(len, drawn)) < characters + 9
    assert drawn == draw(map(iter, files), characters)


def test_memory_does_not_grow_with_the_corpus():
    files = ((f"{n:1000}" for n in range(200)) for _ in range(100))  # 20 MB.
    tracemalloc.start()
    try:
        assert len(draw(files, 50_000)) == 50
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
