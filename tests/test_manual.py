"""The examples run and reach what they promise, and so does every snippet in the manual."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchext

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def number_in(script, pattern):
    return float(re.search(pattern, run("-c", _RUNNER.format(script)))[1])


# As `python examples/x.py` would, but able to import an uninstalled checkout.
_RUNNER = "import runpy, sys; sys.path.append('examples'); runpy.run_path('examples/{}', run_name='__main__')"


def test_the_sweep_finds_a_good_rate_among_some_that_diverge(tmp_path):
    printed = run("-c", _RUNNER.format("train_ensemble.py"), "--plot", tmp_path / "plot.png")
    assert int(re.search(r"(\d+) diverged", printed)[1]) > 0
    assert float(re.search(r"accuracy of ([\d.]+)%", printed)[1]) >= 95
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_gradient_norms_find_spoiled_labels():
    assert number_in("per_sample_gradients.py", r"found (\d+) of the 10") >= 8


def test_the_physics_informed_network_finds_the_solution():
    assert number_in("physics_informed.py", r"largest error ([\d.]+)") < 0.02


def test_the_adaptive_solver_matches_its_loop(tmp_path):
    printed = run("-c", _RUNNER.format("adaptive_solver.py"), tmp_path / "plot.png")
    assert float(re.search(r"from the loop ([\d.]+)", printed)[1]) < 1e-8
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_newtons_basins_are_fused_and_match_a_loop(tmp_path):
    printed = run("-c", _RUNNER.format("newton_basins.py"), tmp_path / "plot.png")
    assert ": fused" in printed and "not fused" not in printed
    assert float(re.search(r"from a loop ([\d.]+)", printed)[1]) < 1e-8
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_influence_finds_images_of_the_predicted_digit(tmp_path):
    printed = run("-c", _RUNNER.format("influence.py"), tmp_path / "plot.png")
    helpful, harmful = map(int, re.findall(r"(\d+)% of the most", printed))
    # Chance gives 10%.
    assert helpful >= 50 and harmful <= 5
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_private_training_learns():
    printed = run("-c", _RUNNER.format("private_training.py"))
    ours, theirs = re.findall(r"accuracy ([\d.]+)% at epsilon ([1-9]\.\d+)", printed)
    assert float(ours[0]) >= 85 and float(ours[0]) == pytest.approx(float(theirs[0]), abs=1)
    assert ours[1] == theirs[1]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if SNIPPET.search(p.read_text())], ids=lambda p: p.name
)
def test_snippets(page, tmp_path):
    if page.name == "compiling.md" and not torchext._torch.versions.FITS_DYNAMO:
        pytest.skip("with this torch the graph breaks")
    # In a file, since examples rejoin only where there is source to read.
    (script := tmp_path / "snippets.py").write_text("\n".join(SNIPPET.findall(page.read_text())))
    run("-c", f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = SNIPPET.sub("", page.read_text())
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.parametrize("module", [torchext, torchext.amp, torchext.debug, torchext.build])
def test_the_api_page_has_every_public_name_with_its_parameters(module):
    page = (ROOT / "docs/api.md").read_text().split(f"## `{module.__name__}`")[1].split("\n## ")[0]
    listed = dict(re.findall(r"`(\w+)(\([^`]*)?`", page))
    names = [x for x in module.__all__ if not inspect.ismodule(getattr(module, x))]
    assert set(names) <= set(listed)
    for name in filter(listed.get, names):
        parameters = re.findall(r"[(, ]\*?(\w+)(?=[=,)])", listed[name])
        assert parameters == list(inspect.signature(getattr(module, name)).parameters)
