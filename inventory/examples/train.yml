# floDl's workload: two hosts that build a git tag, mount the data and dial the launcher on ctl.
cluster:
  controller:
    host: ctl
    path: /opt/train
    join: {discovery: true, min_rank_start: 2, tunnel_only: true}
  workers: []
join:
  ssh: {target: ctl, user: op}
  libtorch: auto
  source: {from: "git+https://example.org/train.git#v3", bin: target/release/train}
  data_source: sshfs://op@nas/export/data
deploy:
  become: true
  hosts:
    gpu1: {ssh: {user: op}}
    gpu2: {ssh: {user: op}, join: {devices: [0, 1]}}
