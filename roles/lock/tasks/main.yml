---
- name: Take the cluster's lock
  flodl.cluster.lock:
    wait: "{{ flodl_lock_wait | default(lookup('ansible.builtin.env', 'FLODL_LOCK_WAIT') or omit) }}"
  run_once: true # noqa: run-once[task]
