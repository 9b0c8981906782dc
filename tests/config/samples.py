"""Small cluster files, built from the parts that a test cares about."""

TOKEN = "5f0c1d2e3a4b69788796a5b4c3d2e1f0"
OTHER_TOKEN = "ab" * 16


def pipeline(*nodes, top=""):
    """Line 1 is `pipeline:`, and the first node is on line 4."""
    rows = [node if "addr:" in node else f"addr: 'h1:9100', {node}" for node in nodes or ("",)]
    listed = "".join(f"    - {{ckpt_dir: /m, {row}}}\n" for row in rows)
    return f"pipeline:\n  model: org/model\n  nodes:\n{listed}" + (f"  {top}\n" if top else "")


def worker(host="w1", more="", devices="[0]"):
    return f"{{host: {host}, local_devices: {devices}, nccl_socket_ifname: eth0, path: /w, {more}}}"


def launcher(window="", workers=None):
    listed = ", ".join([worker()] if workers is None else workers)
    return f"cluster:\n  controller: {{host: ctl, path: /c, join: {{{window}}}}}\n  workers: [{listed}]\n"


def codes(findings):
    return [finding.code for finding in findings]
