"""The docs' commands and Python examples work as written, at a tiny size."""

import importlib
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import hsl_jax
from hsl_jax.envs.check import check_environment
from hsl_jax.sweeps.sweep import is_sweep, parse_sweep
from tests.support import SMALL_OVERRIDES, make_env, remove_unused_overrides

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Later pages use the runs that earlier ones train.
WALK_THROUGH = ["reports", "rendering", "sweeps", "loggers", "api", "skills"]
TINY_OVERRIDES = [*SMALL_OVERRIDES, "env.map=3m", "seeds=2", "total_steps=200"]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def find_commands(page):
    """The module and the overrides of each hsl_jax command in a page's shell blocks."""
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    pattern = r"python -m hsl_jax\.(train|evaluate|render|report) (.*)"
    matches = filter(None, (re.match(pattern, line) for line in lines))
    return [(match[1], shlex.split(match[2], comments=True)) for match in matches]


def shrink_command(overrides):
    """A training command that takes seconds, stays on this machine and reuses compilations."""
    overrides = [
        re.sub(r"^((?:algo\.\w+|config)=)([^,]+),.*", r"\1choice(\2)", override)
        for override in overrides
    ]
    overrides = [
        re.sub(r"^(config=.*)smax_\w+", r"\1smax_6h_vs_8z", override) for override in overrides
    ]
    overrides = [
        override.replace("log.wandb=online", "log.wandb=offline") for override in overrides
    ]
    on_cluster = any(override.startswith("hydra/launcher=") for override in overrides)
    tiny_overrides = remove_unused_overrides(TINY_OVERRIDES, overrides)
    return [*overrides, *tiny_overrides, *["dry_run=true"] * on_cluster]


def run_page(page):
    for module, overrides in find_commands(page):
        if module == "train" and not any(
            re.match("config=smax|env=smax|run_dir=", w) for w in overrides
        ):
            continue
        main = importlib.import_module(f"hsl_jax.{module}").main
        overrides = {
            "train": shrink_command(overrides),
            "evaluate": [*overrides, "episodes=4"],
        }.get(module, overrides)
        assert main(overrides) == 0, overrides


def is_self_contained(overrides):
    """Whether a command needs no stored run, no class from its page and no shell expansion."""
    selectors = [override for override in overrides if re.match("(config|env|algo)=", override)]
    return (
        selectors
        and not any("." in override for override in selectors)
        and "$" not in "".join(overrides)
    )


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(overrides, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, (module, overrides) in enumerate(find_commands(page))
        if module == "train" and is_self_contained(overrides)
    ],
)
def test_every_training_command_is_accepted_at_full_size(overrides):
    if is_sweep(overrides):
        sweep = parse_sweep(overrides)
        assert sweep.build_cells([f"{key}={values[-1]}" for key, values in sweep.jobs.items()])
    else:
        assert hsl_jax.load_config(*overrides).total_steps > 0


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """GitHub's anchor for each heading."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def list_links(page):
    """The path and the anchor of each local link and image."""
    targets = re.findall(r"""(?:\]\(|src=")(?!https?:)([^)"]+)""", read_prose(page))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def find_broken_links(page):
    return [
        (path.name, anchor)
        for path, anchor in list_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_link_targets_and_anchors_exist(page):
    assert find_broken_links(page) == []


def test_the_link_check_detects_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('# A `b`\n[1](#a-b) [2](#c) [3](page.md#d) [4](e.md) <img src="f.png">')
    expected = [("page.md", "c"), ("page.md", "d"), ("e.md", ""), ("f.png", "")]
    assert find_broken_links(page) == expected


def test_every_page_and_image_is_linked():
    linked = {path for page in PAGES for path, _ in list_links(page)}
    assert {*PAGES[1:], *ROOT.glob("docs/images/*")} - linked == set()


def test_the_example_config_file_loads(tmp_path):
    (text,) = find_code_blocks(ROOT / "docs/configuration.md", "yaml")
    (tmp_path / "mine.yaml").write_text(text)
    expected = hsl_jax.load_config("config=smax_mmm2", "algo=qmix", "lr=3e-4", "eval.episodes=256")
    actual = hsl_jax.load_config(config=str(tmp_path / "mine.yaml"))
    assert actual.model_dump(exclude={"config"}) == expected.model_dump(exclude={"config"})


@pytest.mark.parametrize("name", ["meet.Meet", "guess.Guess"])
def test_example_environments_pass_the_check(name, tmp_path, monkeypatch):
    for source in find_code_blocks(ROOT / "docs/environments.md", "python"):
        (tmp_path / source.split()[1]).write_text(source)  # the first line is "# NAME.py"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    try:
        env = make_env(hsl_jax.load_config(env=name))
        assert sys.modules[type(env).__module__].__file__.startswith(str(tmp_path))
        assert check_environment(env) == []
    finally:
        for path in tmp_path.glob("*.py"):
            sys.modules.pop(path.stem, None)


def test_the_api_page_covers_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    first_table = text.partition("```")[0]
    assert set(re.findall(r"(?m)^\| `(\w+)", first_table)) == set(hsl_jax.__all__)
    assert all(callable(getattr(hsl_jax, name)) for name in hsl_jax.__all__)


@pytest.mark.slow
def test_readme_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "README.md")
    assert any(tmp_path.rglob("metrics.jsonl"))


@pytest.mark.slow
def test_manual_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load = hsl_jax.load_config
    monkeypatch.setattr(
        hsl_jax,
        "load_config",
        lambda *overrides, **keys: load(*overrides, *TINY_OVERRIDES, **keys | {"seeds": 2}),
    )
    for page in (ROOT / f"docs/{name}.md" for name in WALK_THROUGH):
        for example in find_code_blocks(page, "python"):
            exec(example, {})
        run_page(page)
    expected_files = (
        "report/results.tex battle.gif battle.mp4 grid_report/report.md qmix_report/curves.csv"
    )
    assert [name for name in expected_files.split() if not Path(name).exists()] == []
