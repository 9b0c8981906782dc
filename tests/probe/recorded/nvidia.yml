# What real NVIDIA machines have printed, as others have published it. test_recorded.py explains the keys.
# A card's fields are cut to those that the probe asks for, and lack their units. An excerpt is laid over a whole
# card from here, so only what bears on its case's checks comes from its source.

- name: an idle H100
  source: https://github.com/utkuozdemir/nvidia_gpu_exporter internal/captures/linux-x86_64__nvidia-h100-80gb-hbm3__590.48.01.txt
  printed_by: nvidia-smi --query-gpu
  well: [gpu-ecc-errors, gpu-remap-pending, gpu-remap-failed, gpu-needs-recovery, gpu-fabric-down,
         gpu-compute-prohibited, gpu-busy, pcie-narrow, gpu-throttled]
  cards:
    - &h100
      name: NVIDIA H100 80GB HBM3
      driver_version: 590.48.01
      compute_cap: 9.0
      pci.bus_id: 00000000:00:09.0
      pcie.link.width.current: 16
      pcie.link.width.max: 16
      gpu_recovery_action: None
      pstate: P0
      clocks_throttle_reasons.active: 0x0000000000000001
      memory.total: 81559
      memory.free: 81081
      compute_mode: Default
      ecc.errors.uncorrected.volatile.total: 0
      retired_pages.pending: "[N/A]"
      remapped_rows.pending: No
      remapped_rows.failure: No
      mig.mode.current: Disabled
      fabric.state: Completed
      fabric.status: Success

- name: an H100 under MIG, which hides its remapped rows
  source: https://github.com/utkuozdemir/nvidia_gpu_exporter internal/captures/linux-x86_64__nvidia-h100-mig__590.48.01.txt
  printed_by: nvidia-smi --query-gpu
  well: [gpu-remap-pending, gpu-remap-failed]
  cards:
    - {<<: *h100, memory.free: 81022, mig.mode.current: Enabled, remapped_rows.pending: "[N/A]", remapped_rows.failure: "[N/A]"}

- name: an idle GeForce, under a driver that has no recovery action
  source: https://github.com/utkuozdemir/nvidia_gpu_exporter internal/captures/linux-x86_64__nvidia-geforce-rtx-2080-super__535.247.01.txt
  printed_by: nvidia-smi -q, and --help-query-gpu for the fields
  well: [gpu-ecc-errors, gpu-needs-recovery, gpu-fabric-down, pcie-narrow, gpu-throttled]
  cards:
    - &geforce
      name: NVIDIA GeForce RTX 2080 SUPER
      driver_version: 535.247.01
      compute_cap: 7.5
      pci.bus_id: 00000000:01:00.0
      pcie.link.width.current: 16
      pcie.link.width.max: 16
      reset_status.reset_required: No
      pstate: P8
      clocks_throttle_reasons.active: 0x0000000000000001
      memory.total: 8192
      memory.free: 7973
      compute_mode: Default
      ecc.errors.uncorrected.volatile.total: "[N/A]"
      retired_pages.pending: "[N/A]"
      remapped_rows.pending: "[N/A]"
      remapped_rows.failure: "[N/A]"
      mig.mode.current: "[N/A]"
      fabric.state: N/A
      fabric.status: N/A

- name: an idle GB10, with one PCIe lane of 16 and its power cap on
  source: https://github.com/utkuozdemir/nvidia_gpu_exporter internal/captures/linux-aarch64__nvidia-gb10__580.173.02.txt
  printed_by: nvidia-smi -q
  well: [pcie-narrow, gpu-throttled, gpu-busy]
  cards:
    - <<: *geforce
      name: NVIDIA GB10
      driver_version: 580.173.02
      compute_cap: 12.1
      pci.bus_id: 0000000F:01:00.0
      pcie.link.width.current: 1
      pcie.link.width.max: 16
      gpu_recovery_action: None
      clocks_throttle_reasons.active: 0x0000000000000004
      memory.total: "[N/A]"
      memory.free: "[N/A]"

- name: an A10 with rows that wait for a reset, of which its driver asks for none
  source: https://github.com/leptonai/gpud components/accelerator/nvidia/query/testdata/nvidia-smi-query.535.129.03.out.0.valid.a10
  printed_by: nvidia-smi -q
  sick: {gpu-remap-pending: error}
  cards:
    - &a10
      <<: *geforce
      name: NVIDIA A10
      driver_version: 535.129.03
      compute_cap: 8.6
      pci.bus_id: 00000000:07:00.0
      memory.total: 23028
      memory.free: 22511
      reset_status.reset_required: No
      ecc.errors.uncorrected.volatile.total: 0
      remapped_rows.pending: Yes
      remapped_rows.failure: No

- name: a double-bit error under a training job
  source: &ecc https://github.com/sirzzang/sirzzang.github.io, the post of 2026-08-11 on a GPU's ECC failure
  printed_by: nvidia-smi -q, and journalctl -k
  sick: {gpu-ecc-errors: error, gpu-remap-pending: error, gpu-xid: error, gpu-needs-recovery: error}
  cards:
    - <<: *h100
      pci.bus_id: 00000000:55:00.0
      ecc.errors.uncorrected.volatile.total: 2
      remapped_rows.pending: Yes
      remapped_rows.failure: No
      gpu_recovery_action: Drain and Reset
  log: &double_bit |
    NVRM: Xid (PCI:0000:55:00): 48, An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at physAddr 0xe9b9107e0 partition 3, subpartition 0.
    NVRM: Xid (PCI:0000:55:00): 171, GDDR, Uncorrectable DRAM error in FBPA 3 subpartition 0 physAddr 0xe9b9107e0
    NVRM: Xid (PCI:0000:55:00): 48, pid=2187734, name=python, channel 0x00000002
    NVRM: Xid (PCI:0000:55:00): 63, pid=2187734, name=python, Row Remapper: New row (0x0000000e9b9107e0) marked for remapping, reset gpu to activate.
    NVRM: Xid (PCI:0000:55:00): 154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)

- name: that card after its reset, with the same log
  source: *ecc
  printed_by: nvidia-smi --query-remapped-rows, and nvidia-smi
  well: [gpu-xid, gpu-ecc-errors, gpu-remap-pending]
  notices: [gpu-xid]
  cards:
    - {<<: *h100, pci.bus_id: "00000000:55:00.0", ecc.errors.uncorrected.volatile.total: 0, remapped_rows.pending: No}
  log: *double_bit

- name: that card's neighbour
  source: *ecc
  printed_by: nvidia-smi, and journalctl -k
  well: [gpu-xid]
  cards:
    - {<<: *h100, pci.bus_id: "00000000:54:00.0", ecc.errors.uncorrected.volatile.total: 0}
  log: *double_bit

- name: firmware that does not answer, on a card that asks for a reset
  source: https://github.com/leptonai/gpud components/accelerator/nvidia/xid/testdata/dmesg-with-xid-119.log, for the log only
  printed_by: dmesg
  sick: {gpu-xid: error, gpu-needs-recovery: error}
  cards:
    - {<<: *h100, pci.bus_id: "00000000:9B:00.0", gpu_recovery_action: Reset}
  log: |
    NVRM: GPU at PCI:0000:9b:00: GPU-509665ad-b600-ac93-3616-d754b23d636d
    NVRM: Xid (PCI:0000:9b:00): 119, pid=2024380, name=nvidia-smi, Timeout after 6s of waiting for RPC response from GPU4 GSP! Expected function 103 (GSP_RM_ALLOC) (0x2081 0x4).
    NVRM: Rate limiting GSP RPC error prints for GPU at PCI:0000:9b:00 (printing 1 of every 30).  The GPU likely needs to be reset.

- name: a row that could not be remapped
  source: https://docs.crusoecloud.com/resources/troubleshooting, as a page on GitHub quotes it
  printed_by: nvidia-smi -q
  sick: {gpu-remap-failed: error}
  cards:
    - {<<: *a10, remapped_rows.pending: No, remapped_rows.failure: Yes}

- name: an RTX 3090 on which CUDA does not start
  source: GitHub, a report of 2026-07-25 on the server fvl09. Search for "physical_gpu=2 FAIL CUDA".
  printed_by: nvidia-smi -q
  sick: {gpu-needs-recovery: error}
  cards:
    - {<<: *geforce, name: NVIDIA GeForce RTX 3090, driver_version: 535.247.01, reset_status.reset_required: Yes, pstate: P0}

- name: a laptop's card that has not woken up
  source: GitHub, notes on an RTX 4050 in D3cold. Search for "Laptop GPU, [GPU requires reset]".
  printed_by: nvidia-smi --query-gpu
  sick: {gpu-needs-recovery: error}
  cards:
    - {<<: *geforce, name: NVIDIA GeForce RTX 4050 Laptop GPU, pstate: "[GPU requires reset]"}

- name: a card that was off the bus when the driver was loaded, and has no Xid
  source: https://github.com/NVIDIA/NVSentinel/issues/155
  printed_by: dmesg. The lines of one message are joined here as /dev/kmsg joins them.
  sick: {gpu-needs-recovery: warning}
  cards: [*h100]
  log: |
    NVRM: The NVIDIA GPU 0000:b3:00.0\x0aNVRM: (PCI ID: 10de:26b5) installed in this system has\x0aNVRM: fallen off the bus and is not responding to commands.
    NVRM: The NVIDIA probe routine failed for 1 device(s).
    NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  570.158.01  Release Build  (dvs-builder@U22-I3-B10-02-5)  Mon Jun  2 13:13:04 UTC 2025

- name: a card that the driver could not start
  source: https://github.com/Cyridd/cmpunlocker/issues/4
  printed_by: dmesg
  sick: {gpu-needs-recovery: warning}
  cards: [*h100]
  log: |
    NVRM: osInitNvMapping: *** Cannot attach gpu
    NVRM: GPU 0000:01:00.0: RmInitAdapter failed! (0x22:0x56:894)
    NVRM: GPU 0000:01:00.0: rm_init_adapter failed, device minor number 0

- name: a fabric that has not formed
  source: The troubleshooting page of NVIDIA's GPU Operator, as a page on GitHub quotes it
  printed_by: nvidia-smi -q
  sick: {gpu-fabric-down: error}
  cards:
    - {<<: *h100, fabric.state: In Progress, fabric.status: N/A}

- name: a fabric manager of another version
  source: https://github.com/NVIDIA/gpu-operator/issues/544 for the versions, and leptonai/gpud for the line's form
  printed_by: nv-fabricmanager
  sick: {fabric-manager-differs: error}
  cards:
    - {<<: *a10, driver_version: 530.41.03, remapped_rows.pending: No}
  files: &switches
    proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information: ""
    run/systemd/system/.keep: ""
  tools: {nv-fabricmanager: "Fabric Manager version is : 530.30.02"}

- name: NVSwitches with no fabric manager installed
  sick: {fabric-manager-stopped: error}
  cards: [&a100 {<<: *a10, name: NVIDIA A100-SXM4-80GB, compute_cap: 8.0, remapped_rows.pending: No}]
  files: *switches

- name: NVSwitches with a fabric manager that runs
  well: [fabric-manager-stopped, fabric-manager-differs]
  cards: [*a100]
  files: {<<: *switches, proc/60/comm: nv-fabricmanage}
  tools: {nv-fabricmanager: "Fabric Manager version is : 535.129.03"}

- name: a vGPU whose profile allows no computing
  source: NREC's notice "vGPU Upgrade February 2024"
  printed_by: nvidia-smi
  sick: {gpu-compute-prohibited: error}
  cards:
    - {<<: *geforce, name: GRID P40-12A, driver_version: 535.154.05, compute_mode: Prohibited}

- name: an H100 under gpu-burn
  source: https://github.com/utkuozdemir/nvidia_gpu_exporter internal/captures/linux-x86_64__nvidia-h100-80gb-hbm3__590.48.01.txt
  printed_by: nvidia-smi
  sick: {gpu-busy: warning}
  cards:
    - {<<: *h100, memory.free: 61262, processes: {11327: 2566, 11328: 1542, 11345: 15690}}

- name: a card with one PCIe lane
  source: https://github.com/geerlingguy/raspberry-pi-pcie-devices/issues/480
  printed_by: lspci
  sick: {pcie-narrow: warning}
  cards:
    - {<<: *geforce, name: Quadro RTX 8000, pcie.link.width.current: 1}

- name: a card whose connector has 8 lanes, in a slot of 16
  source: GitHub, notes on llama.cpp with two such cards. Search for "5060 Ti, 3, 3, 8, 16".
  printed_by: nvidia-smi --query-gpu
  well: [pcie-narrow]
  cards:
    - {<<: *geforce, name: NVIDIA GeForce RTX 5060 Ti, pcie.link.width.current: 8, pcie.link.width.max: 16}

- name: a V100 under its server's power brake
  source: https://github.com/sayfjawad/dell-poweredge-c4130-v100-32g-solution
  printed_by: nvidia-smi -q
  sick: {gpu-throttled: warning}
  cards:
    - {<<: *geforce, name: Tesla V100-SXM2-32GB, clocks_throttle_reasons.active: 0x0000000000000088}

- name: a V100 with two NVLinks down, beside one with all six
  source: https://github.com/Azure/azhpc-diagnostics/issues/73, for the first card
  printed_by: nvidia-smi nvlink -s
  sick: {nvlink-down: warning}
  cards:
    - <<: *geforce
      name: Tesla V100-SXM2-32GB
      links: [25.781 GB/s, 25.781 GB/s, 25.781 GB/s, <inactive>, 25.781 GB/s, <inactive>]
    - <<: *geforce
      name: Tesla V100-SXM2-32GB
      pci.bus_id: 00000000:02:00.0
      links: [25.781 GB/s, 25.781 GB/s, 25.781 GB/s, 25.781 GB/s, 25.781 GB/s, 25.781 GB/s]

- name: A100s with all their NVLinks
  source: https://github.com/NVIDIA/nccl-tests/issues/228
  printed_by: nvidia-smi nvlink -s
  well: [nvlink-down]
  cards:
    - &linked
      <<: *a100
      links: [25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s, 25 GB/s]
    - {<<: *linked, pci.bus_id: "00000000:08:00.0"}
  files: {<<: *switches, proc/60/comm: nv-fabricmanage}

- name: an InfiniBand port that has lost its link
  source: https://github.com/leptonai/gpud/pull/482
  printed_by: ibstat
  sick: {infiniband-down: warning}
  cards: [*h100]
  ports: {mlx5_10: ["1: DOWN", "2: Polling", InfiniBand]}

- name: ports with no cable
  source: https://github.com/NVIDIA/nccl/issues/1935
  printed_by: ibstatus, which prints these files
  well: [infiniband-down]
  cards: [*h100]
  ports: {mlx5_11: ["1: DOWN", "3: Disabled", InfiniBand], mlx5_2: ["1: DOWN", "3: Disabled", Ethernet]}

- name: active ports for RoCE
  source: https://github.com/NVIDIA/nccl/issues/1866
  printed_by: ibstatus
  well: [infiniband-down]
  cards: [*h100]
  ports: {mlx5_0: ["4: ACTIVE", "5: LinkUp", Ethernet], mlx5_1: ["4: ACTIVE", "5: LinkUp", Ethernet]}

- name: InfiniBand with no module for peer memory
  source: https://github.com/NVIDIA/nccl/issues/988
  printed_by: lsmod, which listed none
  sick: {peer-memory-missing: warning}
  cards: [*a100]
  ports: &active {mlx5_0: ["4: ACTIVE", "5: LinkUp", InfiniBand]}

- name: InfiniBand with that module
  source: https://github.com/NVIDIA/nccl/issues/1537
  printed_by: lsmod
  well: [peer-memory-missing]
  cards: [*a100]
  ports: *active
  files: &peermem {sys/module/nvidia_peermem/coresize: 12288}

- name: the usual memlock limit, under which NCCL failed
  source: https://github.com/NVIDIA/nccl-tests/issues/206 for the limit, and Debian 12 for the line
  printed_by: ulimit -l, and /proc/self/limits
  sick: {memlock-low: error}
  cards: [*a100]
  ports: *active
  files: {<<: *peermem, proc/self/limits: "Max locked memory         8388608              8388608              bytes     "}

- name: no memlock limit
  well: [memlock-low]
  cards: [*a100]
  ports: *active
  files: {<<: *peermem, proc/self/limits: "Max locked memory         unlimited            unlimited            bytes     "}

- name: a PLX switch with ACS on
  source: https://github.com/NVIDIA/nccl/issues/304 for the bits and their place, at the end of the next case's list
  printed_by: lspci -vvv
  sick: {pcie-acs-on: warning}
  cards: [*a100, {<<: *a100, pci.bus_id: "00000000:08:00.0"}]
  switch:
    <<: &plx {100: 03 00 41 fb, fb4: 01 00 81 13, 138: 04 00 c1 10, 10c: 19 00 81 14, 148: 02 00 01 e0, e00: 12 00 01 b0,
              b00: 18 00 01 b7, b70: 0b 00 01 00}
    b70: 0b 00 41 f2
    f24: 0d 00 01 00 7f 00 1d 00

- name: a PLX switch's port without ACS
  source: https://github.com/pciutils/pciutils tests/cap-multicast, cut to the headers of its extended capabilities
  printed_by: lspci -xxxx
  well: [pcie-acs-on]
  cards: [*a100, {<<: *a100, pci.bus_id: "00000000:08:00.0"}]
  switch: *plx

- name: that switch with ACS turned off
  source: https://github.com/NVIDIA/nccl/issues/304
  printed_by: lspci -vvv
  well: [pcie-acs-on]
  cards: [*a100, {<<: *a100, pci.bus_id: "00000000:08:00.0"}]
  switch: {<<: *plx, b70: 0b 00 41 f2, f24: 0d 00 01 00 7f 00 00 00}

- name: a container's /dev/shm
  sick: {shm-small: warning}
  cards: [*h100]
  shm_mb: 64

- name: a machine's /dev/shm
  well: [shm-small]
  cards: [*h100]
  shm_mb: 16384
