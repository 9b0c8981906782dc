# examples/ddp on three hosts, of which any two go on. ctl runs the controller and has a clone of this
# repository, nas has the text, and /mnt/runs is one export that all three mount.
cluster:
  controller:
    host: ctl
    path: /opt/train
    join: {min_rank_start: 2}
  workers: []
join:
  source: {from: "rsync://op@ctl/home/op/flodl-deploy/examples/ddp", bin: train.py}
  args: [--steps, "5000"]
  data_source: sshfs://op@nas/export/text
deploy:
  workload: torch
  become: true
  checkpoint_path: /mnt/runs
  hosts:
    gpu1: {ssh: {user: op}}
    gpu2: {ssh: {user: op}, join: {devices: [0, 1]}}
    cpu1: {ssh: {user: op}}
