"""The files for fleets. No cluster or container engine runs here, so the tests act their parts."""

import json
import re
import shlex
import shutil

import jsonschema
import kubernetes_validate
import pytest
import yaml

from support import DOUBLE_FREE, HERE, only, run

# The daemon of the scripts below. It ends with them.
DAEMON = """gpusafed --kernel-log /dev/null --config /tmp/policy.toml 2>/dev/null &
    for _ in $(seq 300); do gpusafectl events >/dev/null 2>&1 && break; sleep 0.1; done"""


@pytest.fixture(scope="module")
def manifests(dist):
    documents = yaml.safe_load_all((dist / "fleet/daemonset.yaml").read_text())
    return {document["kind"]: document for document in documents}


def test_the_manifests_fit_the_schemas_of_kubernetes(manifests):
    assert set(manifests) == {"Namespace", "ResourceQuota", "ConfigMap", "DaemonSet"}
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.34", strict=True)


def test_a_quota_admits_the_priority_of_the_pods(manifests):
    quota, daemons = manifests["ResourceQuota"], manifests["DaemonSet"]
    priority = daemons["spec"]["template"]["spec"]["priorityClassName"]
    assert quota["metadata"]["namespace"] == daemons["metadata"]["namespace"]
    assert quota["spec"]["scopeSelector"]["matchExpressions"] == [
        {"scopeName": "PriorityClass", "operator": "In", "values": [priority]}
    ]
    # `kubectl apply` goes in order.
    assert list(manifests).index("ResourceQuota") < list(manifests).index("DaemonSet")


def test_the_cdi_spec_fits_its_schema(dist, provided):
    folder = only(provided("--cdi-source").glob("**/schema/schema.json")).parent
    schema = json.loads((folder / "schema.json").read_text().replace("defs.json#", "#"))
    schema["definitions"] = json.loads((folder / "defs.json").read_text())["definitions"]
    jsonschema.validate(yaml.safe_load((dist / "fleet/cdi.yaml").read_text()), schema)


@pytest.mark.parametrize("device", ["tools", "all"])
def test_the_edits_of_cdi_protect_a_bare_container(installed, manifests, device):
    pod = manifests["DaemonSet"]["spec"]["template"]["spec"]
    (installer,) = pod["initContainers"]
    volumes = {it["name"]: it.get("hostPath", {}).get("path") for it in pod["volumes"]}
    script = ""
    for mount in installer["volumeMounts"]:
        host, inside = volumes[mount["name"]], mount["mountPath"]
        script += f"mkdir -p {host} {inside}; mount --bind {host} {inside}\n"
    installed.sh(script + shlex.join(installer["command"]))

    spec = yaml.safe_load((installed / "etc/cdi/gpusafe.yaml").read_text())
    script = f"""touch /tmp/policy.toml; rm -rf /var/lib/gpusafe; {DAEMON}
        mkdir -p /tmp/pod; mount -t tmpfs pod /tmp/pod; cd /tmp/pod
        mkdir proc tmp; mount -t proc proc proc
        cp -rL --parents /opt/cuda /lib64 /lib/x86*/lib{{c,m,dl,rt,pthread,gcc_s}}.so.? .
    """
    for mount in spec["containerEdits"]["mounts"]:
        host, inside = mount["hostPath"], "." + mount["containerPath"]
        script += f"""[ -d {host} ] && mkdir -p {inside} || install -D /dev/null {inside}
            mount -o {",".join(mount["options"])} {host} {inside}\n"""
    edits = only(it for it in spec["devices"] if it["name"] == device)["containerEdits"]
    launcher = "/usr/bin/gpusafectl run" if device == "tools" else ""
    script += f"""env -i {shlex.join(edits["env"])} /usr/sbin/chroot . {launcher} \
            /opt/cuda/program double || echo status $?
        echo logged: $(gpusafectl events)"""
    out = installed.sh(script)
    assert DOUBLE_FREE in out and "status 86" in out
    assert re.search("logged: .*double-free", out), out


def test_the_alerts_use_metrics_that_the_daemon_has(installed, manifests, dist):
    (installed / "tmp/policy.toml").write_text(manifests["ConfigMap"]["data"]["gpusafed.toml"])
    page = installed.sh(f"""{DAEMON}
        exec 3<>/dev/tcp/127.0.0.1/9486; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3""")
    series = re.findall(r"gpusafe_\w+(?:\{.*?\})?", (dist / "fleet/alerts.yaml").read_text())
    assert series and [name for name in series if f"\n{name}" not in page] == []


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_alerts_and_they_fire(dist):
    assert "9 rules found" in run("promtool", "check", "rules", dist / "fleet/alerts.yaml")
    run("promtool", "test", "rules", HERE / "alerts_test.yaml")
