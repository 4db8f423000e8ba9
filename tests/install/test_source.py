"""Installs from a Git repository, which must work once that is gone."""

import os
import shutil
import sys
import sysconfig

import pytest

from support import DOUBLE_FREE, HERE, PATH, REPOSITORY, only, run


@pytest.fixture
def source(tmp_path, dist):
    """The files as they are now, committed or not."""
    folder = tmp_path / "source"
    ignore = shutil.ignore_patterns(".git", "target", dist.parent.name)
    shutil.copytree(REPOSITORY, folder, symlinks=True, ignore=ignore)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in "init", "add .", "commit --no-gpg-sign -m all":
        run(*git, *step.split(), cwd=folder)
    return folder


@pytest.fixture
def building(dist):
    """Both tests build unoptimised, which takes a third of the time, and share their crates."""
    folder = dist.parent / "install/cargo"
    # Cargo would take the project's crates from an earlier commit of this repository for fresh.
    for fingerprint in folder.glob("debug/.fingerprint/gpusafe*"):
        shutil.rmtree(fingerprint)
    return {**os.environ, "CARGO_TARGET_DIR": str(folder), "MATURIN_PEP517_ARGS": "--profile dev"}


def catch_a_bug(gpusafectl, cuda, home):
    command = [gpusafectl, "run", "--", cuda / "program", "double"]
    assert DOUBLE_FREE in run(*command, status=86, cwd=home, env={"PATH": PATH, "HOME": str(home)})


def test_cargo_gives_gpusafectl(tmp_path, source, building, cuda):
    root = tmp_path / "installed"
    install = [os.environ.get("CARGO", "cargo"), "install", "--debug", "--locked", "--root", root]
    run(*install, "--git", source.as_uri(), "gpusafectl", cwd=tmp_path, env=building)
    shutil.rmtree(source)

    assert os.listdir(root / "bin") == ["gpusafectl"]
    catch_a_bug(root / "bin/gpusafectl", cuda, tmp_path)


def test_pip_gives_gpusafectl_the_plugin_and_the_header(tmp_path, source, building, cuda):
    root = tmp_path / "installed"
    run(sys.executable, "-m", "venv", root)
    run(root / "bin/pip", "install", f"git+{source.as_uri()}", cwd=tmp_path, env=building)
    shutil.rmtree(source)

    catch_a_bug(root / "bin/gpusafectl", cuda, tmp_path)
    assert (root / "include/gpusafe.h").read_text() == (
        REPOSITORY / "include/gpusafe.h"
    ).read_text()
    # It borrows pytest.
    site = only(root.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(HERE / "plugin_cases.py", tmp_path / "test_cases.py")
    (tmp_path / "pytest.ini").touch()
    variables = {"PATH": PATH, "HOME": str(tmp_path), "STAND_IN": str(cuda)}
    tests = [root / "bin/python", "-m", "pytest", "--gpusafe", "-k", "each_time", "test_cases.py"]
    assert "3 failed" in run(*tests, status=1, cwd=tmp_path, env=variables)
