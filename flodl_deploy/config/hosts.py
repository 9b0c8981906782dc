"""The machines of a cluster, gathered from its workers, nodes, controller and `deploy.hosts`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from flodl_modules.module_utils.base.findings import NOTICE, WARNING
from flodl_modules.module_utils.base.remote import parse_host, parse_ssh

from .blocks import blocks_of
from .discover import candidates
from .flodl import WINDOW, WORKERS, as_recipe, build_join, build_ssh, build_worker, patch_recipe
from .model import Controller, Host, Ssh
from .schema import Document
from .syntax import Keys
from .values import (
    did_you_mean,
    names_every_interface,
    names_loopback,
    names_this_machine,
    parse_addr,
    same_as,
)

LOCAL = "localhost"
_HOSTS = ("deploy", "hosts")
_OURS = ("deploy", "controller")
STANDBY = ("deploy", "standby_controller")


@dataclass
class _Draft:
    name: str
    at: Keys  # where it is first named
    address: str | None = None
    ssh: dict[str, Any] | None = None
    worker: dict[str, Any] | None = None
    nodes: dict[Keys, tuple[str, int]] = field(
        default_factory=dict
    )  # address and port, by where each is given
    overrides: Keys = ()  # its entry in deploy.hosts

    @property
    def local(self) -> bool:
        return self.ssh is None and names_this_machine(self.name)


class HostList:
    """Works out which hosts the file means, and where its controller runs. It flags what conflicts."""

    def __init__(self, doc: Document, *, pipeline: bool, own_controller: bool) -> None:
        self.doc = doc
        self.torch = own_controller and not pipeline
        self.drafts: dict[str, _Draft] = {}  # by name in lower case
        blocks = blocks_of(doc) if pipeline else []
        nodes = {
            (*block.at, "nodes", index): node
            for block in blocks
            for index, node in enumerate(block.get("nodes", default=[]))
        }
        self.found = {found.at: found for block in blocks for found in candidates(block)}
        self.nodes: dict[Keys, tuple[str, int]] = {
            at: parse_addr(node["addr"]) for at, node in nodes.items() if "addr" in node
        }
        self.nodes |= {at: (found.address, found.port) for at, found in self.found.items()}
        self._keys: list[Keys] = [*[_OURS] * own_controller, *[STANDBY] * pipeline]  # may name a controller
        self.logins = self._logins()
        self._add_workers()
        self._add_nodes()
        self._add_overrides()
        self.controller = self._own_controller() if own_controller else self._launcher()
        if pipeline and self.controller and doc.get(*STANDBY, "host"):
            self.controller = replace(self.controller, standby=self._standby(self.controller))
        for draft in self.drafts.values():
            if draft.overrides and (ssh := self._ssh((*draft.overrides, "ssh"))) is not None:
                draft.ssh = (draft.ssh or {}) | ssh
        if self.torch and self.controller and doc.get(*WINDOW, "tunnel_only"):
            self.controller = replace(self.controller, tunnel_only=True)
        if own_controller and self.controller:
            self._check_reach(self.controller, self._controller_key())
        if self.controller and self.nodes and len(self.nodes) == len(nodes) + len(self.found):
            self._check_idle(self.controller)
        if self.controller and blocks[1:] and not self._controller_key() and len(self.drafts) > 1:
            cause = (
                f"The controller runs on {self.controller.host} because that has the first node. "
                "If another host comes first, it moves, and every model restarts."
            )
            fix = f"Set deploy.controller: {{host: {self.controller.address}}}."
            doc.flag(("pipelines",), "controller-implied", cause, fix, NOTICE)

    @property
    def host_of(self) -> dict[Keys, str]:
        return {at: draft.name for draft in self.drafts.values() for at in draft.nodes}

    def _draft(self, name: str, at: Keys) -> _Draft:
        return self.drafts.setdefault(name.lower(), _Draft(name, at))

    def _ssh(self, at: Keys) -> dict[str, Any] | None:
        value = self.doc.get(*at)
        if not isinstance(value, dict):
            return parse_ssh(value) if value else None
        tidy = {"target": parse_host(value["target"])} if "target" in value else {}
        if "identity_file" in value:
            tidy["identity_file"] = str(self.doc.path(*at, "identity_file"))
        return value | tidy

    def _logins(self) -> dict[Keys, dict[str, Any]]:
        """The ssh of each node and of our controller, each with its target."""
        owners = {at: address for at, (address, _) in self.nodes.items()}
        owners |= {at: parse_host(host) for at in self._keys if (host := self.doc.get(*at, "host"))}
        found = {
            at: (self.found[at].ssh if at in self.found else self._ssh((*at, "ssh")), address)
            for at, address in owners.items()
        }
        return {
            at: {"target": address} | (ssh or {})
            for at, (ssh, address) in found.items()
            if ssh is not None or self.doc.broken(*at, "ssh")
        }

    def _reached_by(self, at: Keys) -> _Draft:
        """The host of a login: named for its target, and for its user or port where those differ."""
        ssh = self.logins[at]
        peers = [other for other in self.logins.values() if other["target"].lower() == ssh["target"].lower()]
        differing = [key for key in ("user", "port") if len({peer.get(key) for peer in peers}) > 1]
        name = "-".join(str(ssh[key]) for key in ("target", *differing) if key in ssh)
        if name.lower() == LOCAL and any(node not in self.logins for node in self.nodes):
            name += "-ssh"
        draft = self._draft(name, at)
        known = draft.ssh or {}
        if clash := [key for key in ssh if known.get(key, ssh[key]) != ssh[key] and key != "target"]:
            cause = f"{name} is reached with another ssh {clash[0]} at {self.doc.place(*draft.at)}."
            self.doc.flag((*at, "ssh"), "conflict", cause, f"Give it once, as deploy.hosts.{name}.ssh.")
        draft.ssh = ssh | known
        return draft

    def _add_workers(self) -> None:
        for index, worker in enumerate(self.doc.get(*WORKERS, default=[])):
            if "host" in worker:
                draft = self._draft(parse_host(worker["host"]), (*WORKERS, index))
                draft.worker, draft.ssh = worker, self._ssh((*WORKERS, index, "ssh"))

    def _add_nodes(self) -> None:
        listed = self.doc.get(*_HOSTS, default={})
        names = {
            same_as(parse_host(entry["address"])): n for n, entry in listed.items() if "address" in entry
        }
        names |= {same_as(parse_host(name)): name for name in listed}
        for at, (address, port) in self.nodes.items():
            if at in self.logins:
                draft = self._reached_by(at)
            else:
                draft = self._draft(parse_host(names.get(same_as(address), LOCAL)), at)
            draft.nodes[at] = (address, port)
            draft.address = draft.address or address

    def _add_overrides(self) -> None:
        for at in self._keys:
            if at in self.logins:
                self._reached_by(at)
        targets = {ssh["target"].lower() for ssh in self.logins.values()}
        for name, entry in self.doc.get(*_HOSTS, default={}).items():
            at = (*_HOSTS, name)
            if name.lower() in targets and name.lower() not in self.drafts:
                meant = [
                    d.name for d in self.drafts.values() if d.name.lower().startswith(f"{name.lower()}-")
                ]
                cause = f"{name} stands for several hosts, which differ in their SSH user or port."
                self.doc.flag(at, "duplicate-host", cause, f"Name one of {', '.join(meant)}.")
            draft = self._draft(parse_host(name), at)
            if draft.overrides:
                cause = f"{name} is also named at {self.doc.place(*draft.overrides)}."
                self.doc.flag(
                    at, "duplicate-host", cause, "Join the two: letter case does not tell hosts apart."
                )
            draft.overrides = at
            draft.address = parse_host(entry["address"]) if "address" in entry else draft.address

    def _launcher(self) -> Controller | None:
        block = self.doc.get("cluster", "controller", default={})
        if "host" not in block:
            return None
        name = parse_host(block["host"])
        return Controller(name, name, block.get("port", Controller.port), path=block.get("path", ""))

    def _controller_key(self) -> Keys | None:
        options = ((*_OURS, "host"), ("cluster", "controller", "host"))
        return next((keys for keys in options if self.doc.get(*keys)), None)

    def _own_controller(self) -> Controller | None:
        fallback = self.doc.get("cluster", "controller", "port", default=Controller.port)
        port, at = self.doc.get("deploy", "port", default=fallback), self._controller_key()
        if at is None and self.torch:
            draft = next(iter(self.drafts.values()), None)
            return Controller(draft.name, self._address(draft), port) if draft else None
        if at is None:
            first = next(iter(self.nodes), None)
            return None if first is None else Controller(self.host_of[first], self.nodes[first][0], port)
        return self._controller_at(at, port)

    def _standby(self, first: Controller) -> Controller | None:
        standby = self._controller_at((*STANDBY, "host"), first.port)
        if standby.host != first.host and same_as(standby.address) != same_as(first.address):
            self._check_reach(standby, (*STANDBY, "host"))
            return standby
        cause = f"The controller runs at {first.address} on {first.host} too, so both would fail together."
        self.doc.flag((*STANDBY, "host"), "conflict", cause, "Name another host.")
        return None

    def _controller_at(self, at: Keys, port: int) -> Controller:
        address = parse_host(self.doc.get(*at))
        draft = self._reached_by(at[:-1]) if at[:-1] in self.logins else self._known_as(address)
        if draft is None:
            draft = self._draft(LOCAL if names_this_machine(address) else address, at)
        if address.lower() == draft.name.lower() and not names_loopback(address):
            address = self._address(draft)  # the name may be only an alias in the SSH config
        draft.address = draft.address or address
        return Controller(draft.name, address, port)

    def _known_as(self, address: str) -> _Draft | None:
        if address.lower() in self.drafts:
            return self.drafts[address.lower()]
        for draft in self.drafts.values():
            addresses = [self._address(draft), *(node for node, _ in draft.nodes.values())]
            if same_as(address) in map(same_as, addresses):
                return draft
        local = (draft for draft in self.drafts.values() if draft.local and names_this_machine(address))
        return next(local, None)

    def _address(self, draft: _Draft) -> str:
        override = self._ssh((*draft.overrides, "ssh")) if draft.overrides else None
        target = ((draft.ssh or {}) | (override or {})).get("target")
        return draft.address or (target if target and not names_loopback(target) else draft.name)

    def _check_reach(self, controller: Controller, at: Keys | None) -> None:
        home, homes = self.drafts[controller.host.lower()], [one.host for one in controller.each]
        serving = [draft for draft in self.drafts.values() if draft.nodes or draft.name in homes]
        machines = sorted({"this machine" if draft.local else draft.name for draft in serving})
        dialled: dict[Keys, str] = {(*node, "addr"): address for node, (address, _) in self.nodes.items()}
        for keys, address in (dialled | ({at: controller.address} if at else {})).items():
            if len(machines) > 1 and names_loopback(address):
                cause = f"{address} is a loopback address, and the cluster spans {', '.join(machines[:4])}."
                self.doc.flag(
                    keys, "loopback-address", cause, "Give an address that the other hosts can dial."
                )
        if at and names_every_interface(controller.address):
            cause = f"Nodes cannot dial {controller.address}."
            self.doc.flag(at, "bad-value", cause, "Give one address of the controller's host.")
        for node, (address, port) in home.nodes.items():
            if port == controller.port:
                cause = f"The controller listens on port {port} of {address} too."
                fix = "Give the node another port, or set deploy.port."
                self.doc.flag((*node, "addr"), "duplicate-address", cause, fix)

    def _check_idle(self, controller: Controller) -> None:
        """A misspelt name in deploy.hosts adds a host, and leaves the intended one as it was."""
        homes = [one.host for one in controller.each]
        busy = [d.name for d in self.drafts.values() if d.nodes or d.worker or d.name in homes]
        for draft in [draft for draft in self.drafts.values() if draft.name not in busy][:20]:
            cause = f"{draft.name} in deploy.hosts has no node, so it will serve no layers."
            fix = did_you_mean(draft.name, busy) + "A node's host is named for its ssh target."
            self.doc.flag(draft.at, "idle-host", cause, fix, WARNING)

    def defaults(self, recipes: bool) -> Host:
        """What every host starts from."""
        get = self.doc.get
        recipe = get("join") if recipes else None
        share = get("cluster", "gpu_ram_share")
        return Host(
            name="",
            address="",
            become=get("deploy", "become", default=False),
            user=get("deploy", "user"),
            home=get("deploy", "home"),
            python=get("deploy", "python"),
            env=get("cluster", "env", default={}) | get("deploy", "env", default={}),
            join=None if recipe is None else build_join(recipe, self.controller, share),
        )

    def hosts(self, recipes: bool) -> tuple[Host, ...]:
        defaults = self.defaults(recipes)
        return tuple(self._host(draft, defaults, recipes) for draft in self.drafts.values())

    def _is_optional(self, draft: _Draft) -> bool:
        controls = self.controller is not None and draft.name in [one.host for one in self.controller.each]
        return bool(draft.nodes) and draft.nodes.keys() <= self.found.keys() and not controls

    def _host(self, draft: _Draft, defaults: Host, recipes: bool) -> Host:
        entry = self.doc.get(*draft.overrides) if draft.overrides else {}
        share = self.doc.get("cluster", "gpu_ram_share")
        worker = build_worker(draft.worker, share) if draft.worker else None
        recipe = defaults.join.given if defaults.join else None
        if recipes and "join" in entry:
            recipe = patch_recipe(self.doc, recipe or {}, (*draft.overrides, "join"))
        share = worker.gpu_ram_share if worker else share
        env = (draft.worker or {}).get("env", {})
        if self.torch and worker and self.controller:  # it gets an agent like any other host
            recipe = as_recipe(worker, self.controller.address, recipe or {}, entry.get("join", {}))
            env = (
                {"NCCL_SOCKET_IFNAME": worker.nccl_socket_ifname} if worker.nccl_socket_ifname else {}
            ) | env
            worker = None
        elif self.torch and not draft.overrides:  # it is named only as the controller's
            recipe = None
        implied = draft.ssh is None and not draft.local
        return replace(
            defaults,
            name=draft.name,
            address=self._address(draft),
            ssh=Ssh(draft.name)
            if implied
            else None
            if draft.ssh is None
            else build_ssh(draft.ssh, draft.name),
            ssh_implied=implied,
            optional=self._is_optional(draft),
            env={**defaults.env, **env, **entry.get("env", {})},
            worker=worker,
            join=None if recipe is None else build_join(recipe, self.controller, share),
            **{key: entry[key] for key in ("become", "user", "home", "python") if key in entry},
        )
