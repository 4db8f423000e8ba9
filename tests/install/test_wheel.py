"""The wheel and its pytest plugin, in a new virtual environment."""

import re
import shutil
import sys
import sysconfig
from xml.etree import ElementTree

import pytest

from support import DOUBLE_FREE, HERE, PATH, only, run


@pytest.fixture(scope="module")
def scripts(tmp_path_factory, dist):
    folder = tmp_path_factory.mktemp("wheel") / "an environment"
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-index", only(dist.glob("*.whl")))
    # It borrows pytest and xdist.
    site = only(folder.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.fixture
def python(scripts, cuda, tmp_path):
    shutil.copy(HERE / "plugin_cases.py", tmp_path / "test_cases.py")
    (tmp_path / "pytest.ini").touch()

    def python(*arguments, status, under=()):
        variables = {"PATH": PATH, "HOME": str(tmp_path), "STAND_IN": str(cuda)}
        command = [*under, scripts / "python", *arguments]
        return run(*command, status=status, cwd=tmp_path, env=variables, timeout=300)

    return python


def test_gpusafectl_catches_a_bug(scripts, cuda):
    assert DOUBLE_FREE in run(scripts / "gpusafectl", "run", cuda / "program", "double", status=86)


def test_the_linked_crates_are_credited(scripts):
    notices = only(scripts.parent.glob("**/licenses/THIRD-PARTY-NOTICES")).read_text()
    assert re.search(r"^libloading v\S+\n\S+\nISC$", notices, re.M)
    assert "Permission to use, copy, modify, and/or distribute" in notices
    # A crate may have a further licence for its data.
    assert "encoding_rs LICENSE-WHATWG" in notices
    assert "gpusafe-ptx v" not in notices


@pytest.mark.parametrize("flags", [[], ["-n2"], ["-s"]], ids=["alone", "xdist", "uncaptured"])
def test_just_the_tests_with_findings_fail(python, tmp_path, flags):
    flags = ["--gpusafe", "--gpusafe-wait=3", "--junitxml=out.xml", *flags]
    out = python("-m", "pytest", *flags, status=1)
    assert "9 failed, 5 passed, 1 error" in out
    assert out.count("SUMMARY: gpusafe:") == 1
    reports = {}
    for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase"):
        name, ends = case.get("name"), [end.tag for end in case]
        assert ends == {"passes": [], "fails": ["failure"], "errs": ["error"]}[name.split("_")[1]]
        reports[name] = "".join(case.itertext())
        assert reports[name].count("ERROR: gpusafe: ") == len(ends), out
    assert "out-of-bounds write of 101 bytes" in reports["test_fails_each_time[2]"]
    assert "test_cases.py:" in reports["test_fails_each_time[2]"]
    assert "pluggy" not in reports["test_fails_each_time[2]"]
    assert "write of 102 bytes" in reports["test_fails_with_its_kernel_still_running"]
    assert DOUBLE_FREE in reports["test_fails_in_a_child"]
    assert "ValueError: its own" in reports["test_fails_twice_over"]


def test_without_the_flag_nothing_changes(python):
    out = python("-m", "pytest", "-k", "each_time", status=0)
    assert "3 passed" in out and "gpusafe:" not in out


def test_a_clean_run_passes_with_the_flag_in_addopts(python, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --gpusafe")
    assert "0 findings" in python("-m", "pytest", "-k", "first", status=0)


def test_options_reach_the_runtime(python, tmp_path):
    (tmp_path / "known").write_text("kind:out-of-bounds")
    flags = ["--gpusafe", "-k", "each_time", "--gpusafe-options"]
    assert "3 passed" in python("-m", "pytest", *flags, "suppressions=known", status=0)
    assert "`leak_check`" in python("-m", "pytest", *flags, "leak_chek", status=2)


def test_a_finding_at_import_is_an_error_of_that_file(python, tmp_path):
    (tmp_path / "test_import.py").write_text("import test_cases\ntest_cases.fill(108)")
    out = python("-m", "pytest", "--gpusafe", status=1)
    assert "ERROR collecting test_import.py" in out and "write of 108 bytes" in out


def test_a_finding_after_the_last_test_fails_the_run(python):
    flags = ["--gpusafe", "--gpusafe-options=leak_check", "-k", "first"]
    out = python("-m", "pytest", *flags, status=1)
    assert "1 passed" in out and "ERROR: gpusafe: leak" in out


def test_a_script_that_calls_pytest_is_not_run_twice(python, scripts):
    script = "import pytest, sys; sys.exit(pytest.main(['--gpusafe', '-k', 'each_time']))"
    assert "gpusafectl run" in python("-c", script, status=4)
    assert "3 failed" in python("-c", script, status=86, under=[scripts / "gpusafectl", "run"])
