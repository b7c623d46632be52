"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(find_examples, PAGES)], ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for example in find_examples(page):
        exec(compile(example, str(page), "exec"), namespace)


def test_docstring_examples_run():
    doctest_globals = {"jax": jax, "jnp": jnp, "np": np, "nnx": nnx, "jaxbn": jaxbn}
    sources = (path for path in ROOT.glob("jaxbn/**/*.py") if ">>>" in path.read_text("utf-8"))
    module_names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in sources)
    modules = (importlib.import_module(name.removesuffix(".__init__")) for name in module_names)
    failed, attempted = np.sum([doctest.testmod(m, extraglobs=doctest_globals) for m in modules], 0)
    assert attempted > 0
    assert failed == 0


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_resolve():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in find_anchors(target), f"{page.name} links to {anchor}"


def test_api_reference_lists_every_public_name():
    api_reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in (
        *jaxbn.__all__,
        *jaxbn.linen.__all__,
        *jaxbn.nnx.__all__,
        *jaxbn.keras.__all__,
        *jaxbn.equinox.__all__,
        *jaxbn.haiku.__all__,
    ):
        assert re.search(rf"\b{name}\b", api_reference), name
