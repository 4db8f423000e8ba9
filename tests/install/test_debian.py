"""The Debian packages in a debootstrap root: their contents, and their life from first to last."""

import re

from support import DOUBLE_FREE, only, run

WANTED = "etc/systemd/system/multi-user.target.wants/gpusafed.service"


def test_gpusafectl_catches_a_bug(installed):
    assert DOUBLE_FREE in installed.sh("gpusafectl run -- /opt/cuda/program double", status=86)


def test_a_missing_runtime_is_named(installed):
    out = installed.sh("mount -t tmpfs none /usr/lib/gpusafe; gpusafectl run true", status=2)
    assert "libgpusafe.so is missing" in out


def test_the_unit_is_valid_enabled_and_hardened(installed):
    assert installed.sh("systemd-analyze verify /usr/lib/systemd/system/gpusafed.service") == ""
    assert (installed / WANTED).is_symlink()
    installed.sh("systemd-analyze security --offline=true --threshold=40 gpusafed.service")


def test_the_policy_file_shows_the_defaults_and_valid_examples(installed):
    check = "gpusafed --check-config --config"
    assert installed.sh(f"{check} /etc/gpusafe/gpusafed.toml") == installed.sh(f"{check} /dev/null")
    uncomment = r"sed -E 's/^#([a-z[])/\1/' /etc/gpusafe/gpusafed.toml >/tmp/all.toml"
    assert "students" in installed.sh(f"{uncomment}; {check} /tmp/all.toml")


def test_the_man_pages_have_every_flag(installed):
    for command in "gpusafed", "gpusafectl", "gpusafectl run", "gpusafectl events":
        page = installed.sh(f"MANWIDTH=400 man --warnings {command.replace(' ', '-')}")
        flags = re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", installed.sh(f"{command} --help"), re.M)
        assert flags and [flag for flag in flags if flag not in page] == []
        assert "troff:" not in page


def test_bash_completes_a_flag(installed):
    script = """source /usr/share/bash-completion/completions/gpusafectl
        COMP_WORDS=(gpusafectl run --leak) COMP_CWORD=2
        set +eu; _gpusafectl gpusafectl --leak run; echo ${COMPREPLY[@]}"""
    assert installed.sh(script) == "--leak-check\n"


def test_the_linked_crates_are_credited(installed):
    assert "\nrusqlite v" in (installed / "usr/share/doc/gpusafe/THIRD-PARTY-NOTICES").read_text()


def test_the_header_compiles(installed):
    source = "#include <gpusafe.h>\nint main(void) { gpusafe_release(0); }"
    installed.sh(f"echo '{source}' | gcc -Wall -Werror -x c -o /tmp/pool -; /tmp/pool")


def as_older_release(package, folder):
    """The same package, as if it were release 0.0.1."""
    version, tree = package.name.split("_")[1], folder / package.stem
    run("dpkg-deb", "--raw-extract", package, tree)
    for sources in tree.glob("usr/src/*"):
        sources.rename(sources.with_name("gpusafe-0.0.1"))
    for file in [*tree.glob("DEBIAN/*"), *tree.glob("usr/src/*/dkms.conf")]:
        file.write_text(file.read_text().replace(version, "0.0.1"))
    run("dpkg-deb", "-Znone", "--build", tree, folder)


def test_install_upgrade_and_purge(new_root):
    root = new_root("life")
    root.sh("depmod $(ls /lib/modules); echo libm.so.6 >/etc/ld.so.preload; mkdir /opt/old")
    before = root.files()
    for package in (root / "opt/dist").glob("*.deb"):
        as_older_release(package, root / "opt/old")
    version = only((root / "opt/dist").glob("gpusafe_*.deb")).name.split("_")[1]
    shims = "dkms status gpusafe | sed 's/,.*: / /'"

    root.sh("dpkg -i /opt/old/*.deb")
    assert root.sh(shims) == "gpusafe/0.0.1 installed\n"
    root.sh("""echo 'days = 7' >>/etc/gpusafe/gpusafed.toml
        gpusafectl opt-in on
        systemctl disable gpusafed
        timeout 3 gpusafed --kernel-log /dev/null || test -s /var/lib/gpusafe/events.db""")

    assert "ld.so" not in root.sh("dpkg -i /opt/dist/*.deb")
    assert root.sh(shims) == f"gpusafe/{version} installed\n"
    assert "days = 7" in (root / "etc/gpusafe/gpusafed.toml").read_text()
    assert not (root / WANTED).is_symlink()
    assert DOUBLE_FREE in root.sh("env -i GPUSAFE=1 /opt/cuda/program double", status=86)

    assert "ld.so" not in root.sh("systemctl enable gpusafed; dpkg --remove gpusafe gpusafe-dkms")
    assert (root / "etc/ld.so.preload").read_text() == "libm.so.6\n"
    assert (root / "var/lib/gpusafe/events.db").exists()

    root.sh("dpkg --purge gpusafe gpusafe-dkms")
    # DKMS keeps its signing key, and the folders that it made for modules.
    left = {
        path for path in root.files() ^ before if not re.search(r"/mok\.|/updates(/dkms)?$", path)
    }
    assert left == set()
