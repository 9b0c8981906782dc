---
- name: Stop the hosts that left the file
  flodl.cluster.departed:
    state: "{{ 'purged' if flodl_purge | default(false) | bool else 'stopped' }}"
    forget: "{{ flodl_forget | default(omit) }}"
  register: flodl_departed
  run_once: true # noqa: run-once[task]

- name: Stop all that runs
  flodl.cluster.teardown:
  register: flodl_stopped

- name: Go on without a discovered host that does not answer
  ansible.builtin.meta: end_host
  when: flodl_stopped.left_out is defined

- name: Remove what we installed
  ansible.builtin.include_tasks: purge.yml
  when: flodl_purge | default(false) | bool
