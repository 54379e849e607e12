"""The examples in the docs run, and the table of ops is what the code gives."""

import re
import textwrap
from pathlib import Path

import pytest

import anydnn as dnn
from anydnn import cudnn
from anydnn.cuda import compiler
from tools import op_table

_ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_PAGES = [
    page
    for page in (_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def _script(page):
    """The page's blocks, each on its own lines, so that a traceback points into the page."""
    text, script = page.read_text(), ""
    blocks = list(_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    return script


@pytest.mark.parametrize("page", _PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, python, tmp_path, monkeypatch):
    """In a process of their own, because they set defaults and write files."""
    monkeypatch.chdir(tmp_path)
    code = f"exec(compile({_script(page)!r}, {str(page)!r}, 'exec')); print('done')"
    assert python(code, ANYDNN_CACHE_DIR=tmp_path / "cache").endswith("done")


@pytest.mark.parametrize("name", op_table.OPS)
def test_the_table_is_right_about_an_op(name):
    """Planning also compiles the op's kernels, in all four dtypes."""
    try:
        compiler.version(), cudnn.library()
    except dnn.LibraryError as error:
        pytest.skip(f"needs cuDNN and NVRTC: {error}")
    assert op_table.rows(name) in op_table.PAGE.read_text(), "run python tools/op_table.py"


def test_the_table_has_each_op_and_nothing_else():
    text = op_table.PAGE.read_text()
    assert text.startswith(op_table.HEAD)
    rows = text.removeprefix(op_table.HEAD).splitlines()
    assert [row.split("`")[1] for row in rows[::2]] == op_table.OPS


def test_an_op_with_no_sample_is_an_error(monkeypatch):
    monkeypatch.setattr(op_table, "OPS", [*op_table.OPS, "unheard_of"])
    with pytest.raises(LookupError, match="no sample call of unheard_of"):
        op_table.rows("conv")
