"""The reference pages show docstrings as they are written."""

import inspect

import pytest

import anydnn as dnn

markdown = pytest.importorskip("markdown", reason="needs the docs extra").markdown
docstrings = pytest.importorskip("tools.docstrings", reason="needs the docs extra")


def page(function):
    text = docstrings.markdown(inspect.getdoc(function))
    return markdown(text, extensions=["def_list", "fenced_code", "tables"])


def test_shapes_groups_formulas_and_examples_come_through():
    html = page(dnn.conv).replace("&#42;", "*")
    assert "<dt><b>w</b> : <i>array, shape (K, C / groups, *kernel)</i></dt>" in html
    assert "<dt><b>alpha, beta</b> : <i>float</i></dt>" in html
    assert "<dd>The activation's coefficient.</dd>" in html
    assert "is set:</p>\n<pre><code>(x * w)[n, k, o]" in html
    assert '<code class="language-pycon">&gt;&gt;&gt; x, w =' in html


def test_a_table_keeps_its_columns():
    row = "<td>clipped_relu</td>\n<td><code>min(max(x, 0), coef)</code></td>\n<td>6</td>"
    assert row in page(dnn.activation)
