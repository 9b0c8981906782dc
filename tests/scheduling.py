"""Which of pytest-xdist's workers runs which file, so that all end at about the same time.

The queue goes from the longest file with hosts to the shortest, and then from the shortest file without to
the longest. Two workers take from its front, and any other from its back. So the run ends with short files,
and while it lasts at most two large beds take RAM.
"""

from xdist.scheduler import LoadFileScheduling

# Files that take over a minute, the longest first. One that is missing here only starts later.
LONGEST = """
    fleet/test_training network/test_on_hosts deploy/test_faults fleet/test_pipeline deploy/test_failover
    training/test_deploy deploy/test_redeploy drift/test_interrupted deploy/test_as_root cohort/test_deploy
    deploy/test_without_root drift/test_other_workloads fleet/test_identity drift/test_training
    deploy/test_upgrade probe/test_on_hosts manual/test_operate image/test_torch_clones
    sanity/test_sanity runtime/test_vulkan runtime/test_every_type deploy/test_installed runtime/test_gpu
    cohort/test_runs cohort/test_stops planning/test_generic farm/test_compare
""".split()  # noqa: SIM905
AT_THE_FRONT = ("gw0", "gw1")


def put_in_order(items):
    """Sorts the files, and keeps the order within each."""

    def files_marked(name):
        return {item.path for item in items if item.get_closest_marker(name)}

    with_hosts, slow = files_marked("hosts"), files_marked("slow")
    ranks = {name: len(LONGEST) + 1 - index for index, name in enumerate(LONGEST)}

    def place(item):
        length = ranks.get(f"{item.path.parent.name}/{item.path.stem}", item.path in slow)
        return (0, -length, item.path) if item.path in with_hosts else (1, length, item.path)

    items.sort(key=place)


class FromBothEnds(LoadFileScheduling):
    def _assign_work_unit(self, node):
        if node.gateway.id not in AT_THE_FRONT:
            self.workqueue.move_to_end(next(reversed(self.workqueue)), last=False)
        super()._assign_work_unit(node)
