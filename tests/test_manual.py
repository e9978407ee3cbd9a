"""Runs the code in the manual, a page at a time, with a small model in place of Granite.

A block right after `<!-- not run: REASON -->` is left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.server.rig import write_tiny_model
from moe_jax.checkpoints import loading
from tests.models.helpers import add_tokenizer, copy_of
from tests.server.helpers import serving, small_engine

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
URL = "http://127.0.0.1:8000"
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    found = BLOCK.findall(text_of(page))
    return [(kind, code) for skip, kind, code in found if kind in ("python", "sh") and not skip]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def url(page, tmp_path):
    """That of a running server, if the page's code calls one."""
    if not any(URL in code for _, code in blocks(page)):
        yield URL
        return
    model = loading.load(write_tiny_model(tmp_path / "served"))
    with serving(small_engine(model), model.config, GRANITE) as server:
        yield str(server.http.base_url)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(blocks, PAGES[1:])], ids=name_of)
def test_the_code_runs(page, url, tmp_path, monkeypatch):
    small = add_tokenizer(copy_of("granitemoe", tmp_path / "models"))
    locate = loading.locate

    def local(name, revision, **options):
        return (
            locate(small, None, **options) if name == GRANITE else locate(name, revision, **options)
        )

    monkeypatch.setattr(loading, "locate", local)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(loading.__file__).parents[2]))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {}
    for kind, code in blocks(page):
        if kind == "python":
            exec(code.replace(URL, url), namespace)
            continue
        script = f'moe-jax() {{ python -m moe_jax.cli "$@"; }}\n{code.replace(GRANITE, str(small))}'
        subprocess.run(["bash", "-eo", "pipefail", "-c", script], check=True, input="", text=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_and_blocks_say_what_they_are(page):
    assert {kind for _, kind, _ in BLOCK.findall(text_of(page))} <= {"python", "sh", "json", "text"}
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", text_of(page))):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", BLOCK.sub("", text_of(path)), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
