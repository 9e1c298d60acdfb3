"""The manual's links, settings and commands are held to the code."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import float_layouts
from tests.support.server import forked_server
from vllm_ext_ascend import cli
from vllm_ext_ascend.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(page):
    """Yield each command's words. In a block of output, only a line after `$ ` is one."""
    for language, block in FENCED.findall(page.read_text()):
        block = block.replace("\\\n", "")
        start = {"sh": r"^", "text": r"^\$ "}.get(language)
        for line in re.findall(start + r"((?:[^'\n#]|'[^']*')+)", block, re.M) if start else ():
            words = shlex.split(line)
            while words and re.match(r"\w+=", words[0]):
                words.pop(0)
            if words:
                yield [Path(words[0]).name, *words[1:]]


def rows(heading):
    section = (
        (ROOT / "docs/settings.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    )
    return [line.split(" | ") for line in section.splitlines() if re.match(r"\| \[?`", line)]


def names(heading):
    return {name for row in rows(heading) for name in re.findall(r"`(.+?)`", row[0])}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)(.+?)\)", FENCED.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)", FENCED.sub("", target.read_text()), re.M)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, link


@each_page
def test_commands_have_real_options_and_settings(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for program, *words in commands(page):
        if program == "vllm-ext-ascend":
            assert cli.parse(words).run
        elif program == "make":
            assert words[0] in targets
        elif words[:1] == ["-m"] and words[1].startswith("benchmarks."):
            assert (ROOT / words[1].replace(".", "/")).with_suffix(".py").exists(), words
        if "--hf-overrides" in words:
            overrides = json.loads(words[words.index("--hf-overrides") + 1])
            Settings.model_validate(overrides.get("ext_ascend", {}))


def test_every_setting_is_listed_with_its_default():
    listed = {row[0].strip("|` "): json.loads(row[2].strip("`")) for row in rows("Settings")}
    assert listed == Settings().model_dump()


def test_every_variable_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "vllm_ext_ascend").rglob("*.py"))
    ours = set(re.findall(r'"((?:EXT_ASCEND|JEV)_[A-Z0-9_]+)"', source))
    read = set(re.findall(r'environ\.get\("(\w+)"', source))
    assert ours | read <= names("Variables")
    assert {name for name in names("Variables") if name.startswith(("EXT_", "JEV_"))} == ours


def test_every_command_is_listed():
    modules = (ROOT / "vllm_ext_ascend/cli").glob("[a-z]*.py")
    assert names("Commands") == {module.stem.replace("_", "-") for module in modules}


def test_the_walk_through_serves_and_answers_on_the_double(tiny, tmp_path):
    page = ROOT / "docs/ascend.md"
    folder = float_layouts.save(tiny("untied_llama"), tmp_path / "model")
    _, _, _, *options = next(words for words in commands(page) if words[:2] == ["vllm", "serve"])
    curl = next(words for words in commands(page) if words[0] == "curl")
    with forked_server(folder, tmp_path / "log", *options, on="A2", plain=True) as url:
        curl = [word.replace("localhost:8000", url) for word in curl]
        reply = json.loads(subprocess.check_output([*curl, "--silent", "--noproxy", "*"]))
    assert reply["usage"]["completion_tokens"] > 0
    (shown,) = re.findall(r"^Layer mlp.down_proj(.*)", page.read_text(), re.M)
    assert re.search(
        re.sub(r"\d[\d\\.]*", r"[\\d.]+", re.escape(shown)), (tmp_path / "log").read_text()
    )
