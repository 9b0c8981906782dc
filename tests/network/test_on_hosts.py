"""One cluster on its private network, under a capture from its first packet. The tests run in order.

h1 runs the controller and h2 a stage. h3 runs the other from behind the NAT of h4, which is no member.
h5 is added to the file later, and h6 is never in it.
"""

import json
import re

import pytest
import yaml

from flodl_modules.module_utils.network.settings import Names, NetworkSettings, default_subnet, hub_address
from tests.bed.nat import INSIDE, capturing, put_behind_nat
from tests.bed.process import wait_until
from tests.deploy.project import REPO, Project, changes, node, processes, states

pytestmark = pytest.mark.hosts
TOKEN, NEW_TOKEN = "5f0e1d2c3b4a69788796a5b4c3d2e1f0", "cd" * 16
NAMES, SUBNET = Names("default"), default_subnet("default")
HUB = hub_address(SUBNET)
# A WireGuard message starts with its type, from 1 to 4, and three zero bytes.
WIREGUARD = "(udp portrange 21820-21821 and udp[8] >= 1 and udp[8] <= 4 and udp[8:4] & 0xffffff = 0)"
# How a host that has been retired answers one of those: "port unreachable", with the message's header.
BOUNCED = "(icmp[0] = 3 and icmp[1] = 3 and icmp[17] = 17 and icmp[30:2] = 21820)"
DROP = "nft 'table ip test {{ chain c {{ type filter hook {} priority 0; {} drop; }}; }}'"
DIAL = """
import socket, sys
for place in sys.argv[1:]:
    address, port = place.split(":")
    try:
        socket.create_connection((address, int(port)), 1.5).close()
        print(place)
    except OSError:
        pass
"""
TRAIN = """
import os, time, torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(int(os.environ["RANK"]))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(100):
    inputs = torch.randn(16, 4)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    model.zero_grad()
    loss.backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
    if step == 50:
        print("halfway", flush=True)
        while not os.path.exists("/srv/train/go"):
            time.sleep(0.2)
print(f"ends with loss {loss.item()} and weights {model.module.weight.tolist()}", flush=True)
torch.distributed.destroy_process_group()
"""
ENROL = """
import json, sys
sys.path.insert(0, "/mnt/code")
from flodl_modules.module_utils.network.install import ensure_network
from flodl_modules.module_utils.network.settings import NetworkSettings, secret_of
settings = NetworkSettings(**json.load(sys.stdin))
ensure_network(settings, secret_of(sys.argv[1]), wait=int(sys.argv[2]), in_use=True, check=False)
"""


@pytest.fixture(scope="module")
def project(make_bed, cache, tiny, tmp_path_factory):
    with make_bed(6, binds={"/mnt/code/flodl_modules": REPO / "flodl_modules"}) as bed:
        put_behind_nat(bed, bed["h3"], bed["h4"])
        for host in bed.hosts:
            host.write("/etc/sudoers.d/op", "op ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)
        project = Project(tmp_path_factory.mktemp("network"), cache, bed)
        project.env["LAB_TOKEN"], project.model = TOKEN, tiny
        yield project


def write(project, **deploy):
    nodes = [node("h2", user="op"), node("h3", user="op", addr=f"{INSIDE}:9100")]
    controller = {"host": "h1", "ssh": "op@h1"}
    deploy = {"network": "wireguard", "become": True, "token_env": "LAB_TOKEN", **deploy}
    project.write(project.model, nodes, controller=controller, **deploy)


def status(host):
    return json.loads(host.run(f"cat {NAMES.status} || echo {{}}").stdout)


def paths(host):
    return {peer["host"]: peer["path"] for peer in status(host).get("peers", {}).values()}


def reached(host, *places):
    return host.run(f"python3 - {' '.join(places)}", input=DIAL).stdout.split()


def await_answer(host, place):
    wait_until(lambda: reached(host, place) == [place], f"{place} to answer {host.name}")


def listening(host):
    return [line.split()[3] for line in host.run("ss -Hltn 'sport != :22'").stdout.splitlines()]


def life(project):
    """What would change if an interface, a service or the pipeline were made anew."""
    hosts = [project.bed[name] for name in ("h1", "h2", "h3")]
    interface = f"cat /sys/class/net/{NAMES.interface}/ifindex; wg show {NAMES.interface} public-key"
    state = json.loads(hosts[0].run(f"curl -s {HUB}:1337/state.json").stdout)
    return [(host.run(interface).stdout, processes(host)) for host in hosts], state["epoch"]


def enrol(host, settings, token, wait=50):
    """What a clone does at boot, and the module in a deploy. Returns the refusal's text."""
    host.write("/tmp/enrol.py", ENROL)
    return host.run(
        f"python3 -B /tmp/enrol.py {token} {wait}", input=json.dumps(settings), check=False
    ).stderr


def assert_only_wireguard_and_ssh(seen, bed):
    assert seen.packets(f"not arp and not tcp port 22 and not {WIREGUARD} and not {BOUNCED}") == []
    assert seen.packets(f"{WIREGUARD} and host {bed['h4'].address} and host {bed['h1'].address}")
    assert seen.packets(f"host {bed['h4'].address} and host {bed['h2'].address}") == []


def test_what_stands_in_the_way_is_refused_before_any_change(project):
    bed = project.bed
    write(project, hosts={"h3": {"become": False}})
    bed["h2"].run(f"ip route add {SUBNET} dev eth0")
    codes, said = project.refused()
    bed["h2"].run(f"ip route del {SUBNET}")

    assert "needs-root" in codes["h3"]
    assert "subnet-in-use" in codes["h2"]
    assert "deploy.become: true" in said
    assert bed["h1"].run("ls /var/lib/flodl-network", check=False).returncode != 0


def test_a_host_behind_nat_carries_a_stage_and_the_wire_shows_only_wireguard_and_ssh(project):
    bed = project.bed
    write(project)
    with capturing(bed, project.folder / "pipeline.pcap") as seen:
        project.first_run = project.playbook("-vvv")
        answer = project.json("generate", "Hello", "--raw", "--max-tokens", "8")

    assert len(answer["token_ids"]) == 8
    assert f"h1: joined; private address {HUB}" in project.first_run.stdout
    assert_only_wireguard_and_ssh(seen, bed)
    assert (status(bed["h3"])["nat"], paths(bed["h3"])) == (True, {"h2": "relayed"})
    bed["h2"].run(f"ip route add {INSIDE} via {bed['h4'].address}")
    assert reached(bed["h2"], f"{INSIDE}:22") == []


def test_private_keys_stay_on_their_hosts(project):
    hosts = [project.bed[name] for name in ("h1", "h2", "h3")]
    for host in hosts:
        key = host.run(f"wg show {NAMES.interface} private-key").stdout.strip()
        assert key not in project.first_run.output
        search = "grep -rlaFf - /var/lib/flodl-network /run/flodl-network /var/log /etc/systemd /tmp"
        found = [(other.name, other.run(search, input=key, check=False).stdout) for other in hosts]
        assert [one for one in found if one[1]] == [(host.name, f"{NAMES.folder}/key.json\n")]
        assert host.run(f"cat {NAMES.folder}/key.json {NAMES.secret}", user="op", check=False).stdout == ""
    assert hosts[0].run(f"cat {NAMES.secret}").stdout not in project.first_run.output


def test_a_host_outside_reaches_no_port_even_with_a_route_to_the_private_address(project):
    bed, outsider = project.bed, project.bed["h4"]
    for name, via in (("h1", bed["h1"].address), ("h2", bed["h2"].address), ("h3", INSIDE)):
        private, places = status(bed[name])["address"], listening(bed[name])
        job = f"{private}:{1337 if name == 'h1' else 9100}"
        assert [place for place in places if not place.startswith(HUB.rsplit(".", 2)[0])] == []
        await_answer(bed["h2"], job)
        outsider.run(f"ip route replace {SUBNET} via {via}")
        assert reached(outsider, job, job.replace(private, via), f"{via}:22") == [f"{via}:22"]
    forwarding = "cd /proc/sys/net/ipv4/conf; grep -l 1 */forwarding"
    assert bed["h1"].run(forwarding).stdout.split() == [f"{NAMES.interface}/forwarding"]

    bed["h3"].run("nft flush ruleset")  # as a reload of the host's firewall does
    wait_until(lambda: NAMES.table in bed["h3"].run("nft list tables").stdout, "the rules to return")
    outsider.run(f"ip route del {SUBNET}")


def test_a_second_run_with_one_more_host_changes_no_other(project):
    before = life(project)
    write(project, hosts={"h5": {"ssh": "op@h5"}})
    assert states(project.json("up", "--check", "--limit", "h5", expect=1)) == {"h5": "differs"}
    assert status(project.bed["h5"]) == {}

    assert changes(project.playbook()) == {"h1": 0, "h2": 0, "h3": 0, "h5": 1}
    assert life(project) == before


def test_hosts_that_reach_each_other_talk_directly_and_otherwise_through_the_hub(project):
    bed = project.bed
    stage = f"{status(bed['h2'])['address']}:9100"
    wait_until(lambda: paths(bed["h5"]) == {"h2": "direct", "h3": "relayed"}, "a direct path")
    bed["h1"].run(DROP.format("forward", f"ip saddr {status(bed['h5'])['address']}"))
    await_answer(bed["h5"], stage)  # past the hub
    bed["h1"].run("nft delete table ip test")

    bed["h5"].run(DROP.format("input", f"ip saddr {bed['h2'].address}"))
    wait_until(
        lambda: paths(bed["h5"])["h2"] == paths(bed["h2"])["h5"] == "relayed", "the path to be given up"
    )
    await_answer(bed["h5"], stage)


def test_the_probe_is_red_where_the_hub_does_not_relay(project):
    hub = project.bed["h1"]
    hub.run(DROP.format("forward", ""))
    done = project.cli("probe", "--limit", "h2,h3", expect=None)
    hub.run("nft delete table ip test")
    assert done.returncode == 1
    assert "pair-blocked" in done.output
    assert re.search(r"iptables\s+-I\s+FORWARD", done.output)


def test_a_new_token_and_mtu_leave_the_tunnel_up_and_a_new_subnet_is_refused(project):
    before = life(project)
    for name in ("h1", "h2", "h3", "h5"):
        host = project.bed[name]
        settings = json.loads(host.run(f"cat {NAMES.settings}").stdout)["settings"]
        assert enrol(host, {**settings, "mtu": 1360}, NEW_TOKEN) == ""
        assert host.run(f"cat /sys/class/net/{NAMES.interface}/mtu").stdout == "1360\n"
    assert "network-in-use" in enrol(host, {**settings, "subnet": "10.9.8.0/24"}, NEW_TOKEN)
    assert life(project) == before


def test_a_host_in_no_file_gets_its_address_with_the_token_and_not_with_the_old_one(project):
    host = project.bed["h6"]
    settings = NetworkSettings("default", "clone", SUBNET, 21820, 1360, False, ["h1"]).to_json()
    assert "network-unreachable" in enrol(host, settings, TOKEN, wait=8)
    assert "clone" not in paths(project.bed["h1"])

    assert enrol(host, settings, NEW_TOKEN) == ""
    stage = f"{status(project.bed['h3'])['address']}:9100"
    await_answer(host, stage)


def test_the_network_is_back_after_a_reboot_before_the_services(project):
    hub = project.bed["h1"]
    addresses = [status(host).get("address") for host in project.bed.hosts]
    hub.reboot()
    project.bed["h5"].reboot()
    health = f"curl -fs {HUB}:1337/health"
    wait_until(lambda: status(project.bed["h5"]).get("connected"), "h5")
    wait_until(lambda: hub.run(health, check=False).returncode == 0, "the pipeline")

    assert [status(host).get("address") for host in project.bed.hosts] == addresses
    show = "systemctl show --value -p {}TimestampMonotonic {}"
    ready = hub.run(show.format("ActiveEnter", NAMES.unit)).stdout
    assert int(ready) <= int(hub.run(show.format("InactiveExit", "flodl-default-h1-controller")).stdout)


def test_a_host_behind_nat_carries_a_ddp_rank(project):
    bed, trainers = project.bed, [project.bed["h2"], project.bed["h3"]]
    if not project.file.exists():  # when it is run alone
        write(project, hosts={"h5": {"ssh": "op@h5"}})
        project.cli("up")
    for host in trainers:
        host.write("/srv/train/train.py", TRAIN)
    content = yaml.safe_load(project.file.read_text())
    content["deploy"].update(workload="torch", hosts={name: {"ssh": f"op@{name}"} for name in ("h2", "h3")})
    project.file.write_text(
        yaml.safe_dump(
            {"deploy": content["deploy"], "join": {"bin": "/srv/train/train.py", "libtorch": "cpu"}}
        )
    )
    project.bed = None  # the control side has no way out
    project.cli("fetch")
    project.bed = bed

    def said(text):
        logs = (host.run("cat /home/op/.flodl/clusters/*/hosts/*/logs/join.log").stdout for host in trainers)
        return re.findall(text, "".join(logs))

    with capturing(bed, project.folder / "torch.pcap") as seen:
        assert states(project.json("up"))["h5"] == "retired"
        wait_until(lambda: len(said("halfway")) == 2, "both ranks")
        for host in trainers:
            assert {place.split(":")[0] for place in listening(host)} == {status(host)["address"]}
        for host in trainers:
            host.run("touch /srv/train/go")
        wait_until(lambda: len(said("ends with")) == 2, "the end of the run")

    assert_only_wireguard_and_ssh(seen, bed)
    [one, other] = said(r"ends with loss (\S+) and weights (.*)")
    assert (one[1], float(one[0]) < 0.01, len(said("halfway"))) == (other[1], True, 2)


def test_down_removes_it(project):
    project.cli("down")
    for name in ("h1", "h2", "h3"):
        left = "ls /sys/class/net /var/lib /run /etc/systemd/system/{,*/}; nft list tables; ps -eo comm"
        assert re.findall(r"flodl\S*|wireguard-go", project.bed[name].run(left).stdout) == []
