---
- name: Pass over a file that the calling role has read
  ansible.builtin.meta: end_role
  when: flodl_file_is_read | default(false)

- name: Read the cluster file
  flodl.cluster.cluster:
  register: flodl_file
  run_once: true # noqa: run-once[task]

- name: Apply the connection settings that the inventory leaves open
  ansible.builtin.set_fact:
    "{{ item.name }}": "{{ item.value }}"
  delegate_to: "{{ item.host }}"
  delegate_facts: true
  loop: "{{ flodl_file.settings }}"
  loop_control:
    label: "{{ item.name }}"
  run_once: true # noqa: run-once[task]

- name: Lock the cluster, in a play that changes it
  flodl.cluster.lock:
    wait: "{{ flodl_lock_wait | default(lookup('ansible.builtin.env', 'FLODL_LOCK_WAIT') or omit) }}"
  register: flodl_lock
  when: flodl_takes_lock | default(false)
  run_once: true # noqa: run-once[task]
