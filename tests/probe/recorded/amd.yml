# What real AMD machines have printed, as others have published it. test_recorded.py explains the keys.
# AMD's tools print what they read in sysfs. Here their values are put back into those files.

- name: an Instinct with no errors
  source: https://github.com/ROCm/omnistat/pull/158, and https://github.com/ROCm/rocm-systems/issues/11468 for XGMI
  printed_by: rocm-smi's library, and rdci
  well: [gpu-ecc-errors, xgmi-errors]
  devices:
    0000:1b:00.0: {ras/umc_err_count: &none "ue: 0\nce: 0", ras/gfx_err_count: *none, ras/xgmi_wafl_err_count: *none}

- name: uncorrected errors in memory
  sick: {gpu-ecc-errors: error}
  devices:
    0000:1b:00.0: {ras/umc_err_count: "ue: 2\nce: 0"}

- name: an MI308X with no bad page
  source: https://github.com/ROCm/rocm-systems/pull/8488
  printed_by: rdci
  well: [gpu-remap-pending, gpu-remap-failed]
  devices:
    0000:1b:00.0: {ras/gpu_vram_bad_pages: ""}

- name: a bad page that is still in use
  sick: {gpu-remap-pending: error}
  devices:
    0000:1b:00.0: {ras/gpu_vram_bad_pages: "0x00000002 : 0x00001000 : P"}

- name: more bad pages than the driver allows
  sick: {gpu-remap-failed: error}
  devices: {"0000:1b:00.0": {}}
  log: |
    amdgpu 0000:1b:00.0: amdgpu: Saved bad pages 130 reaches threshold value 128

- name: an MI50 whose reset has failed
  source: https://github.com/ROCm/ROCm/issues/1886
  printed_by: dmesg
  sick: {gpu-needs-recovery: error}
  devices: {"0000:e3:00.0": {}}
  log: |
    amdgpu 0000:e3:00.0: amdgpu: uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!
    amdgpu 0000:e3:00.0: amdgpu: GPU reset begin!
    amdgpu 0000:e3:00.0: amdgpu: Failed to send message 0x26, response 0x0
    [drm:amdgpu_device_fw_loading [amdgpu]] *ERROR* resume of IP block <psp> failed -62
    amdgpu 0000:e3:00.0: amdgpu: GPU reset(1) failed

- name: a reset that has worked
  source: https://github.com/ROCm/ROCm/issues/1584
  printed_by: journalctl
  well: [gpu-needs-recovery]
  devices: {"0000:03:00.0": {}}
  log: |
    amdgpu: Failed to quiesce KFD
    amdgpu 0000:03:00.0: amdgpu: GPU reset begin!
    amdgpu 0000:03:00.0: amdgpu: MODE2 reset
    amdgpu 0000:03:00.0: amdgpu: GPU reset succeeded, trying to resume

- name: an MI300X whose XGMI links failed under a training job
  source: https://github.com/ROCm/ROCm/issues/4021
  printed_by: dmesg, whose total is that of the file
  sick: {xgmi-errors: warning}
  devices:
    0000:9d:00.0: {ras/xgmi_wafl_err_count: "ue: 0\nce: 1533"}
  log: |
    amdgpu 0000:9d:00.0: {1}socket: 6, die: 1, 1533 correctable hardware errors detected in total in xgmi_wafl block

- name: cards that all have the same links down
  source: AMD SMI's changelog, on `amd-smi xgmi --link-status`
  printed_by: amd-smi
  well: [xgmi-down]
  devices:
    0000:08:00.0: {xgmi: U U U U D U D X}
    0000:44:00.0: {xgmi: U U U U D U D X}

- name: a card with a link fewer than its like
  sick: {xgmi-down: warning}
  devices:
    0000:08:00.0: {xgmi: X U U U U U U U}
    0000:44:00.0: {xgmi: X U U U D U U U}

- name: an MI100 whose memory is too hot
  source: &hot https://github.com/ROCm/ROCm/issues/1468
  printed_by: dmesg
  sick: {gpu-throttled: warning}
  devices: {"0000:29:00.0": {}}
  log: &throttling |
    amdgpu 0000:29:00.0: WARN: GPU thermal throttling temperature reached, expect performance decrease. HBM.

- name: that card when it has been idle for a while
  source: *hot
  printed_by: sensors
  well: [gpu-throttled]
  devices:
    0000:29:00.0:
      hwmon/hwmon3/temp1_input: 66000
      hwmon/hwmon3/temp1_crit: 100000
      hwmon/hwmon3/temp2_input: 71000
      hwmon/hwmon3/temp2_crit: 100000
      hwmon/hwmon3/temp3_input: 68000
      hwmon/hwmon3/temp3_crit: 94000
  log: *throttling
  files: {proc/uptime: 5000.00 9000.00}

- name: a card at full speed that reports throttling at each boot
  source: GitHub, a team's notes on its Instinct hosts, for the warning. Search for "expect performance decrease. VR."
  printed_by: dmesg
  well: [gpu-throttled]
  devices: {"0001:01:00.0": {}}
  log: |
    amdgpu 0001:01:00.0: WARN: GPU is throttled, expect performance decrease. VR.
    [drm] Initialized amdgpu 3.64.0 for 0001:01:00.0 on minor 1

- name: a Radeon with 8 of its 16 lanes, which only its outer bridge shows
  source: https://github.com/nokyan/resources/issues/512
  printed_by: sysfs
  sick: {pcie-narrow: warning}
  devices:
    0000:03:00.0:
      pp_dpm_pcie: "0: 2.5GT/s, x8 250Mhz\n1: 16.0GT/s, x8 1143Mhz *"
      current_link_width: 16
      max_link_width: 16
      ../../current_link_width: 8
      ../../max_link_width: 16

- name: an RX 7800 XT with all its lanes
  source: https://github.com/ilya-zlobintsev/LACT/issues/334
  printed_by: sysfs
  well: [pcie-narrow]
  devices:
    0000:0c:00.0: {current_link_width: 16, max_link_width: 16, ../../vendor: 0x1022, ../vendor: 0x1022}

- name: an RX 6800 XT in the lower of its two levels, which has one lane
  source: The list amd-gfx, 2022-04-05, "Why does the sysfs current_link_speed report a different value", for the levels
  printed_by: sysfs
  well: [pcie-narrow]
  devices:
    0000:03:00.0:
      pp_dpm_pcie: "0: 2.5GT/s, x1 310Mhz *\n1: 8.0GT/s, x16 619Mhz"
      ../../current_link_width: 1
      ../../max_link_width: 16

- name: another process with most of the memory
  sick: {gpu-busy: warning}
  devices: {"0000:1b:00.0": {}}
  files: {sys/class/kfd/kfd/proc/72/vram_1: 42949672960}

- name: a monitor with a little of it
  well: [gpu-busy]
  devices: {"0000:1b:00.0": {}}
  files: {sys/class/kfd/kfd/proc/72/vram_1: 2097152}
