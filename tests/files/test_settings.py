import pytest

from vllm_ext_ascend import settings
from vllm_ext_ascend.errors import InputError


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("labels", "must be an object"),
        ({"lables": True}, "unknown key 'lables'; it takes labels, head,"),
        *(({"labels": v}, "labels must be true or a list") for v in ("yes", 1, [], [""], [1])),
        ({"head": 3}, "head must be a file's path, not 3"),
        ({"draft_vocab": ""}, "which is not a file"),
        ({"draft_head": "int8"}, 'draft_head must be "int4" or absent'),
        ({"activations": True}, 'activations must be "int8" or absent'),
        ({"labels": ["a"], "head": __file__}, "has its own"),
    ],
)
def test_bad_setting(value, message):
    with pytest.raises(InputError, match=message):
        settings.parse(value, ".")
