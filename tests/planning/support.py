"""Models, nodes and probed hosts for the planner."""

from pathlib import Path

import pytest

from flodl_deploy.config import Cluster, Controller, Node, Pipeline
from flodl_deploy.planning.assignment import Assignment
from flodl_deploy.planning.layout_record import record_of
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.architecture import parse_architecture

GB, GIB = 10**9, 2**30


def model(layers=12, hidden=2048, intermediate=5504, heads=16, vocab=8000, positions=512, **more):
    """By default a layer takes 0.1 GB at bf16."""
    shape = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": heads}
    sizes = {"num_hidden_layers": layers, "vocab_size": vocab, "max_position_embeddings": positions}
    return parse_architecture({"model_type": "llama", **shape, **sizes, **more})


def large(layers, **more):
    """A layer takes 1 GB at bf16."""
    return model(layers, hidden=6144, intermediate=18944, heads=48, **more)


def node(name, device="cpu", **settings):
    """`a` is a:9100, and `a2` is a:9102."""
    host, port = name[0], 9100 + int(name[1:] or 0)
    return Node(host, port, host, "models", tuple(device.split("+")), **settings)


def gpu(index=0, gb=24, free=None, vendor="nvidia", arch="sm_86", **more):
    sizes = {"vram_mb": int(gb * GB) >> 20, "free_mb": int((gb if free is None else free) * GB) >> 20}
    facts = {"name": "card", "driver": "580.65.06", "unified": False, "offered": True, "uuid": f"GPU-{index}"}
    return {"index": index, "vendor": vendor, "arch": arch, **sizes, **facts, **more}


def host(ram=8, free=None, speed=10.0, gpus=(), rtt_ms=None, pools=()):
    """The parts of a probe's report that the planner reads."""
    return {
        "memory": {"total": int(ram * GB), "available": int((ram if free is None else free) * GB)},
        "memory_pools": [{"id": name, "total": size * GB, "available": size * GB} for name, size in pools],
        "cpu": {"cores": 8, "copy_gbps": speed},
        "gpus": list(gpus),
        "pairs": [{"to": other, "rtt_ms": ms} for other, ms in (rtt_ms or {}).items()],
    }


def seat(
    nodes, hosts, shape=None, *, controller="z", second=None, after=None, down=(), draft=None, **settings
):
    """A host is a report or its GB of RAM. `after` is the assignment that runs now, but for `down`."""
    nodes = tuple(node(one) if isinstance(one, str) else one for one in nodes)
    reports = {name: one if isinstance(one, dict) else host(one) for name, one in hosts.items()}
    record = after and record_of(after.placement, after.layout)
    surveys = {name: {"agents": {}, "manifest": record and {"placement": record}} for name in reports}
    for stage in after.layout.stages if after else ():
        if stage.node.host in surveys and stage.node.addr not in down:
            surveys[stage.node.host]["agents"][f"node-{stage.node.port}"] = {"child": 1, "rss": 0}
    pipeline = Pipeline("lab/model", nodes, **settings)
    cluster = Cluster(
        Path("fdl.cluster.yml"),
        pipeline=pipeline,
        controller=Controller(controller, controller, standby=second and Controller(second, second)),
    )
    return Assignment.of(cluster, shape or model(), reports, surveys, [record] if record else [], {}, draft)


def short(addr):
    name, port = addr.split(":")
    return f"{name}{int(port) - 9100 or ''}"


def told(assignment):
    """A plan in a line: "a 0:6, b 6:12, s 6:12 for b"."""
    return ", ".join(
        "{} {}:{}".format(short(stage.node.addr), *stage.layers)
        + (f" for {short(stage.covers)}" if stage.covers else "")
        for stage in assignment.layout.stages
    )


def refusal(code, *arguments, **settings):
    with pytest.raises(Refusal) as caught:
        seat(*arguments, **settings)
    assert (caught.value.findings[0].code, caught.value.exit_code) == (code, 2), caught.value
    return caught.value.findings[0]


def warned(assignment):
    return [finding["code"] for finding in assignment.to_json()["advice"]]
