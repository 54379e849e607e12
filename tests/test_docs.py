"""The examples in the docs run, and the table of ops is what the code gives."""

import re
import shutil
import textwrap
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import pytest

import anydnn as dnn
from anydnn import cudnn
from anydnn.cuda import compiler
from anydnn.engines.onednn import library as onednn
from tests import catalogue
from tests.mpi import on_two_ranks
from tools import op_table

_ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_OPTIONAL = {"cupy", "dask", "jax", "numba", "torch"}
_PAGES = [
    page
    for page in (_ROOT / "README.md", *sorted(_ROOT.glob("docs/**/*.md")))
    if "```python" in page.read_text()
]


def _script(page, folder):
    """The page's blocks, each on its own lines, so that a traceback points into the page.

    One that names a file of the package is saved as that instead, in a copy in `folder`.
    """
    text, script = page.read_text(), ""
    blocks = list(_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        if named := re.match(r"# src/(anydnn/\S+\.py)\n", block[2]):
            if not (folder / "anydnn").exists():
                shutil.copytree(Path(dnn.__file__).parent, folder / "anydnn")
            (folder / named[1]).write_text(block[2])
            continue
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    return script


def _need(*loaders):
    try:
        for load in loaders:
            load()
    except dnn.LibraryError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("page", _PAGES, ids=lambda page: str(page.relative_to(_ROOT)))
def test_the_examples_of_a_page_run(page, python, tmp_path, monkeypatch, request):
    """In a process of their own, because they set defaults and write files."""
    script = _script(page, tmp_path)
    imported = set(re.findall(r"^(?:import|from) (\w+)", script, re.MULTILINE))
    if imported & {"cupy", "numba"}:
        request.getfixturevalue("gpu")
    if missing := [name for name in imported & _OPTIONAL if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if page == _ROOT / "docs" / "cudnn.md":
        _need(compiler.version, cudnn.library)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path / "cache"))
    code = f"exec(compile({script!r}, {str(page)!r}, 'exec')); print('done')"
    is_installed = entry_points(group="torch_dynamo_backends", name="anydnn")
    if 'backend="anydnn"' in script and not is_installed:
        code = f"import anydnn.torch; {code}"  # as the manual says for a source tree
    if "mpi4py" in imported:
        assert on_two_ranks("-c", code).count("done") == 2
    else:
        assert python(code).endswith("done")


@pytest.mark.cpu
@pytest.mark.parametrize("name", catalogue.OPS)
def test_the_table_is_right_about_an_op(name):
    """Planning also compiles the op's kernels, in all four dtypes."""
    _need(compiler.version, cudnn.library, onednn.load)
    assert op_table.rows(name) in op_table.PAGE.read_text(), "run python tools/op_table.py"


def test_the_table_has_each_op_and_nothing_else():
    text = op_table.PAGE.read_text()
    assert text.startswith(op_table.HEAD)
    rows = text.removeprefix(op_table.HEAD).splitlines()
    assert [row.split("`")[1] for row in rows[::2]] == list(catalogue.OPS)
