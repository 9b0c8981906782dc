---
flodl_probe_cpu: false
flodl_probe_skip_mount: false
flodl_probe_skip_libtorch: false
flodl_probe_skip_plan: false
flodl_probe_strict: false
flodl_probe_timeout: 20
flodl_probe_bandwidth: false
flodl_probe_deep: false
flodl_probe_show_warnings: true
flodl_probe_before_deploy: false
flodl_probe_spare_dead: false
