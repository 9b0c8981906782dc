---
# First, while the host's record still names them.
- name: Withdraw the host's keys at each far end
  flodl.cluster.access_grant:
    end: "{{ item }}"
  delegate_to: "{{ item.via or inventory_hostname }}"
  loop: "{{ flodl_stopped.ends }}"
  loop_control:
    label: "{{ item.user }}@{{ item.host }}"
  throttle: 8 # sshd drops logins beyond ten at once
  register: flodl_withdrawn

- name: Purge the host
  flodl.cluster.teardown:
    purge: true
    stopped: "{{ flodl_stopped }}"
    grants: "{{ flodl_withdrawn.results }}"
  register: flodl_purged

- name: Forget the cluster on the control node
  flodl.cluster.forget:
  run_once: true # noqa: run-once[task]
