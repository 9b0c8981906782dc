"""Module payloads are kept between runs, in a folder that nobody else can have written."""

import sys

from tests.deploy.project import Project


def test_a_later_run_uses_the_kept_payload_unless_others_could_have_written_it(tmp_path):
    project = Project(tmp_path, None)
    project.env["ANSIBLE_LOCAL_TEMP"] = str(tmp_path / "ansible")
    (tmp_path / "hosts.ini").write_text(
        f"here ansible_connection=local ansible_python_interpreter={sys.executable}"
    )

    def probes():
        return '"cores"' in project.cli("probe", "--cpu", "--json", "-i", "hosts.ini", expect=None).stdout

    assert probes()
    (kept,) = tmp_path.glob("ansible/flodl-payloads-*/*modules.probe-*")
    kept.write_text("not a payload")
    assert not probes()
    kept.parent.chmod(0o777)
    assert probes()
