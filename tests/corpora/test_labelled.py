"""Labels that read alike are one."""

import pytest

from vllm_ext_ascend.decisions.fitting.examples import read_examples
from vllm_ext_ascend.decisions.labels import read_labels

COMPOSED, DECOMPOSED = "caf\u00e9 noir", "cafe\u0301 noir"


def pairs(path):
    return [(example.text, example.label) for example in read_examples(path)]


@pytest.mark.parametrize("other", [DECOMPOSED, DECOMPOSED.upper(), "caf\u00e9\u00a0 noir"])
def test_one_class_has_one_spelling(save, other):
    path = save(f"text,label\na,{COMPOSED}\nb,{other}\nc,{COMPOSED}\nd,tea\ne,tea\n")
    assert [label for _, label in pairs(path)] == [COMPOSED] * 3 + ["tea"] * 2


def test_a_text_keeps_its_spelling_but_counts_once(save):
    path = save(f"text,label\n{COMPOSED},x\n{DECOMPOSED},x\na,x\n{DECOMPOSED},y\nb,y\n")
    assert len(pairs(path)) == 4
    assert (DECOMPOSED, "y") in pairs(path)


def test_a_labels_file_is_composed(save):
    assert read_labels(save("e\u0301\na\n")) == ["\u00e9", "a"]
