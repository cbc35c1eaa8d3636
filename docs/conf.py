"""Build with `sphinx-build -W docs docs/_build`. That runs every ```python block and every notebook."""

import logging
import re
from pathlib import Path

import nbformat
from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

HERE = Path(__file__).parent

project = html_title = "pymc_scores"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "jupyter_execute"]
html_theme = "furo"
html_show_copyright = html_show_sphinx = html_copy_source = False
html_static_path, html_css_files = ["_static"], ["outputs.css"]
html_math_renderer = "mathml"  # MathJax would need a network
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"

nb_execution_mode = "cache"
nb_execution_cache_path = str(HERE / "_build" / "cache")
nb_execution_in_temp = nb_execution_show_tb = nb_merge_streams = True
nb_execution_timeout = 900
nb_output_stderr = "remove"  # other packages' warnings hold local paths

# Run unseen before each page and notebook. A doubtful number fails the build, and a plot shows only its figure.
PRELUDE = """import warnings, pymc_scores
warnings.simplefilter("error", pymc_scores.ScoreWarning)
warnings.filterwarnings("ignore", ".*ipywidgets")  # a progress bar would print this among the outputs
display_by_type = get_ipython().display_formatter.ipython_display_formatter.for_type_by_name
display_by_type("arviz_plots.plot_collection", "PlotCollection", lambda plot: None)"""
SAVED_OUTPUT = r"\n```text\n(?:[^`]*\n)?```\n|\n!\[[^\n]*\]\(figures/[^\n]+\)\n"  # see refresh.py
HEADER = "---\nfile_format: mystnb\nkernelspec: {name: python3, display_name: Python}\n---\n"


def copy_course(app):
    """Bring the notebooks under the source folder, without their saved outputs."""
    course, texts = HERE / "course", {"index.md": (HERE.parent / "notebooks" / "README.md").read_text()}
    paths = sorted((HERE.parent / "notebooks").glob("*.ipynb"))
    texts["index.md"] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(path.stem for path in paths) + "\n```\n"
    for path in paths:
        notebook = nbformat.read(path, as_version=4)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.update(outputs=[], execution_count=None)
        prelude = nbformat.v4.new_code_cell(PRELUDE, id="prelude", metadata={"tags": ["remove-cell"]})
        notebook.cells.insert(1, prelude)
        texts[path.name] = nbformat.writes(notebook)
    course.mkdir(exist_ok=True)
    for stale in (path for path in course.iterdir() if path.name not in texts):
        stale.unlink()
    for name, text in texts.items():
        text, copy = text.replace("](../docs/", "](../"), course / name
        if not copy.exists() or copy.read_text() != text:
            copy.write_text(text)


def run_python_blocks(app, docname, source):
    """The pages stay plain Markdown in the repository, and become notebooks here."""
    if app.env.doc2path(docname).suffix == ".md" and "\n```python\n" in source[0]:
        prelude = f"\n```{{code-cell}} ipython3\n:tags: [remove-cell]\n{PRELUDE}\n```\n"
        text = re.sub(rf"(?<=\n```\n)(?:{SAVED_OUTPUT})", "", source[0])
        text = text.replace("\n```python\n", f"{prelude}\n```python\n", 1)
        source[0] = HEADER + text.replace("\n```python\n", "\n```{code-cell} ipython3\n")
    source[0] = source[0].replace("](../notebooks/", "](course/").replace("](course/README.md", "](course/index.md")


def link_citations(app, doctree, docname):
    """Link each "Author (year)" that the bibliography lists to its entry, in pages and docstrings alike."""
    keys = re.findall(r"^- \*\*(.+?)\*\*", (HERE / "bibliography.md").read_text(), re.MULTILINE)
    if docname == "bibliography":
        for key in doctree.findall(nodes.strong):
            key.parent["ids"].append(nodes.make_id(key.astext()))
        return
    cited = re.compile("(" + "|".join(re.escape(key).replace(r"\ ", r"\s+").replace("'", "['’]") for key in keys) + ")")
    page = app.builder.get_relative_uri(docname, "bibliography")
    for text in list(doctree.findall(nodes.Text)):
        if isinstance(text.parent, nodes.paragraph) and len(parts := cited.split(text.astext())) > 1:
            links = {key: f"{page}#{nodes.make_id(key.replace("'", '’'))}" for key in parts[1::2]}
            text.parent.replace(
                text, [nodes.reference("", p, refuri=links[p]) if p in links else nodes.Text(p) for p in parts]
            )


def write_mathml(translator, node):
    translator.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app):
    app.connect("builder-inited", copy_course)
    app.connect("builder-inited", lambda app: logging.getLogger().setLevel("WARNING"))  # the theme lowers it
    app.connect("source-read", run_python_blocks)
    app.connect("doctree-resolved", link_citations)
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
