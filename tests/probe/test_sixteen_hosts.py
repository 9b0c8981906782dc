import pytest

from tests.libtorch.archive import real_libtorch

from .support import block, errors_by_host, give_project, mount_sshfs, probe_bed, told, workers_file

pytestmark = pytest.mark.hosts


def test_three_stuck_hosts_and_one_blocked_pair_are_exactly_what_is_reported(make_bed, tmp_path):
    with make_bed(16, binds={"/opt/torch": real_libtorch()}) as bed:
        for host in bed.hosts:
            give_project(host)
            host.write("/data/part", "bytes")
        bed["h3"].cut()
        bed["h7"].write(
            "/usr/local/bin/nvidia-smi", "#!/bin/sh\ntrap '' TERM INT HUP\nsleep 3600\n", 0o755
        )  # F2
        bed["h11"].write("/srv/export/part", "bytes")
        bed["h11"].run("rm /data/part")
        mount_sshfs(bed["h11"], "/data")
        bed["h11"].run("ls /data && kill -STOP $(pgrep -x sftp-server)")  # F19, with the listing cached
        block(bed["h14"], f"ip saddr {bed['h5'].address} tcp flags syn / syn,ack drop")
        file = workers_file(
            tmp_path, bed, {host.name: {"data_path": "/data", "docker": "dev"} for host in bed.hosts}
        )

        reports = probe_bed(bed, file, "--timeout", "12")

        assert len(reports) == 16
        assert errors_by_host(reports) == {
            "h3": ["unreachable"],
            "h7": ["gpu-driver-hung"],
            "h11": ["mount-hung"],
            "h5": ["pair-blocked"],
            "h14": ["pair-blocked"],
        }
        assert "timed out" in told(reports["h3"], "unreachable")
        assert "/data" in told(reports["h11"], "mount-hung")
        blocked = [
            (name, pair["to"]) for name in reports for pair in reports[name]["pairs"] if pair["faults"]
        ]
        assert blocked == [("h5", "h14")]
        assert sum(len(report["pairs"]) for report in reports.values()) == 15 * 14
        assert bed["h7"].run("pgrep 'python|flodl|sleep|nvidia'", check=False).stdout == ""
