import pytest
import torch

from tests.support.heads import save_published_head
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head.file import read_head

ROWS = torch.arange(8.0).view(2, 4).bfloat16()


def test_the_published_format_has_no_metadata(tmp_path):
    save_published_head(tmp_path / "head", ROWS, [9, 0])
    file = read_head(tmp_path / "head", vocab_size=10, width=4)
    assert (file.weight.tolist(), file.token_ids, file.labels) == (ROWS.tolist(), [9, 0], None)


@pytest.mark.parametrize(
    ("rows", "ids", "metadata", "message"),
    [
        (ROWS, [3, 3], {}, "duplicate id 3"),
        (ROWS, [3, 10], {}, "10, out of range"),
        (ROWS, [3, -1], {}, "-1, out of range"),
        (ROWS, [3.0, 4.0], {}, "not a list of integers"),
        (ROWS, [3], {}, r"need floats of shape \(1, 4\)"),
        (torch.ones(2, 5), [3, 4], {}, "model of width 4"),
        (ROWS / 0, [3, 4], {}, "NaN or infinity"),
        (ROWS, [3, 4], {"format_version": "4"}, "format_version 4"),
        (ROWS, [3, 4], {"format_version": "2"}, "bias is missing"),
        (ROWS, [3, 4], {"vocab_size": "11"}, "vocabulary of 11"),
        (ROWS, [3, 4], {"labels": '["a"]'}, "list of 2 strings"),
    ],
)
def test_bad_file(tmp_path, rows, ids, metadata, message):
    save_published_head(tmp_path / "head", rows, ids, **metadata)
    with pytest.raises(InputError, match=message):
        read_head(tmp_path / "head", vocab_size=10, width=4)
