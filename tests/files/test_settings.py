from types import SimpleNamespace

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


def test_files_are_found_once_and_a_saved_result_is_not_trusted(tmp_path):
    (file := tmp_path / "rows.head").touch()
    config = SimpleNamespace(ext_ascend={"head": "rows.head"})
    settings.resolve(config, str(tmp_path), None)
    settings.keep(config, head={"token_ids": [1]})
    file.unlink()
    assert settings.of(config, "elsewhere", None).head == file
    config.ext_ascend = None
    assert settings.resolve(config, str(tmp_path), None) == settings.Settings()
    assert settings.kept(config, "head") is None
