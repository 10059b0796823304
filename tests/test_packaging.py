"""The installed command, outside the checkout."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from specpipe.config import compose
from support import ROOT, write_lines

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NOT_SOURCE = shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__", "tests")


def run(*arguments, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", **options)
    assert (done.returncode, "Warning:" in done.stderr) == (0, False), done.stderr
    return done.stdout


@pytest.mark.parametrize("kind", ["wheel", "git"])
@pytest.mark.slow
def test_the_installed_command_generates_sweeps_and_reports(tiny, tmp_path, monkeypatch, kind):
    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip")
    shutil.copytree(ROOT, source, ignore=NOT_SOURCE)
    files = {path.relative_to(source) for path in (source / "specpipe").rglob("*.*")}
    files |= {"specpipe" / path.relative_to(source) for path in (source / "conf").rglob("*.*")}
    monkeypatch.chdir(tmp_path)
    if kind == "wheel":
        run(*pip, "wheel", "--no-deps", source)
        (package,) = tmp_path.glob("*.whl")
        download = *pip, "download", "--no-deps", "--dest", "downloads", package, "--python-version"
        codes = [subprocess.run([*download, f"3.{minor}"], capture_output=True).returncode for minor in (13, 14, 15)]
        assert codes == [1, 0, 0]
    else:
        for step in "init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all":
            run("git", *step.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-compile", "--target", site, package)
    shutil.rmtree(source)
    assert {path.relative_to(site) for path in (site / "specpipe").rglob("*.*")} == files

    def specpipe(*arguments):
        shared = f"model.path={tiny}", "max_new_tokens=4", "runtime.backend=torch", "tree=chain"
        return run(site / "bin" / "specpipe", *arguments, *shared, env=os.environ | {"PYTHONPATH": str(site)})

    assert specpipe("prompt=Hi").strip()
    Path("mine.yaml").write_text("# @package _global_\ndefaults:\n  - override /task: bench\nlimit: 1\n")
    ranking = specpipe("-m", "experiment=mine.yaml", "mode=none,suffix", "output_dir=s")
    assert ranking.count("1/1") == 2
    Path("s/report.html").unlink()
    assert specpipe("task=report", "output_dir=s") == ranking
    assert Path("s/report.html").exists()


def get_requirements(*extras, **environment):
    lines = PROJECT["dependencies"] + [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    requirements = [
        entry for entry in map(Requirement, lines) if not entry.marker or entry.marker.evaluate(environment)
    ]
    return {canonicalize_name(entry.name): entry.specifier for entry in requirements}


def test_requirements_admit_the_versions_under_test():
    """Otherwise users would install versions that the tests have not run on."""
    specifiers = get_requirements("test") | {"python": SpecifierSet(PROJECT["requires-python"])}
    versions = {name: platform.python_version() if name == "python" else metadata.version(name) for name in specifiers}
    assert {name: version for name, version in versions.items() if version not in specifiers[name]} == {}
    assert (ROOT / ".python-version").read_text().strip() in specifiers["python"]


def test_test_extra_includes_other_extras_except_ray_on_python_315():
    expected = get_requirements("launchers", "ray", "optuna", "bench")
    assert expected.items() <= get_requirements("test", python_version="3.14").items()
    assert expected.keys() - get_requirements("test", python_version="3.15").keys() == {"ray", "hydra-ray-launcher"}


def test_kernels_directory_shadows_no_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_nothing_installs_specpipe_from_pypi():
    pages = ROOT / "README.md", ROOT / ".ci" / "run", *(ROOT / "docs").glob("*.md")
    installs = [line.partition("pip install")[2] for page in pages for line in page.read_text().splitlines()]
    packages = [install.partition("&&")[0] for install in installs if install]
    assert packages
    assert not [package for package in packages if "specpipe" in package and "git+" not in package]


def test_two_runs_in_one_second_get_two_directories(monkeypatch):
    monkeypatch.setattr(compose.time, "strftime", lambda _: "now")
    assert compose._unique_output_dir.__wrapped__() != compose._unique_output_dir.__wrapped__()


def test_a_config_can_run_code_as_the_docs_warn_and_a_prompts_file_cannot(command):
    assert "`hydra.callbacks`" in (ROOT / "docs" / "configuration.md").read_text()
    Path("plug_in.py").write_text("open('ran', 'w')\ndef same(logits, prompt, output):\n    return logits\n")
    write_lines("p.jsonl", [{"prompt": "a", "logits": {"custom": {"f": {"_target_": "plug_in.same"}}}}])
    assert (command("prompts=p.jsonl")[0], Path("ran").exists()) == (1, False)
    assert (command("prompt=a", "+logits.custom.f._target_=plug_in.same")[0], Path("ran").exists()) == (0, True)
