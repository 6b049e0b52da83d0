"""The manual's code runs, its links resolve, and its API reference is complete. The site's build runs the gallery."""

import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot
import pytest

import rkspaces
import rkspaces.estimators
import rkspaces.plot
import rkspaces.testing

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
INCLUDE_PAGES = {"index.md", "changelog.md"}
"""The pages that only include a file of the root directory in the site."""
SEARCH_TERMS = {
    "cokriging.md": ["cokriging", "coregionalization", "ICM", "LMC", "imputation", "multi-output"],
    "inputs.md": ["observations"],
    "kernels.md": ["ARD", "anisotropic"],
    "large-data.md": ["inducing points", "Nystroem", "Vecchia"],
    "learning.md": ["hyperparameters", "marginal likelihood"],
    "ridge.md": [
        "Gaussian process",
        "GP",
        "Hilbert space",
        "heteroscedastic",
        "kriging",
        "nugget",
        "regression",
        "regularization",
    ],
    "uncertainty.md": ["posterior"],
}
"""The terms that must lead to each page. The site's search ranks a match in a heading highest."""


def extract_code_blocks(page):
    """Return the Python blocks of `page`, each padded so that a traceback has the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    matches = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run_in_one_namespace(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in extract_code_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    matplotlib.pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "module", [rkspaces, rkspaces.estimators, rkspaces.plot, rkspaces.testing], ids=lambda module: module.__name__
)
def test_api_reference_lists_every_public_name(module):
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    tables = re.findall(rf"currentmodule:: {module.__name__}\n(.*?)```", text, re.DOTALL)
    listed_names = re.findall(r"^   (\w+)$", "".join(tables), re.MULTILINE)
    assert sorted(listed_names) == sorted(module.__all__)


@pytest.mark.parametrize("page_name", SEARCH_TERMS)
def test_headings_contain_search_terms(page_name):
    text = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    headings = " ".join(re.findall(r"^#+ (.*)", text, re.MULTILINE))
    assert [term for term in SEARCH_TERMS[page_name] if not re.search(rf"\b{term}\b", headings, re.IGNORECASE)] == []


def test_readme_links_every_page():
    text = README.read_text(encoding="utf-8")
    page_names = {page.name for page in PAGES if page != README} - INCLUDE_PAGES
    assert [name for name in page_names if f"(docs/{name})" not in text] == []
