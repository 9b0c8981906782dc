---
- name: Read the cluster file
  flodl.cluster.cluster:
  register: flodl_file

- name: Apply the connection settings that the inventory leaves open
  ansible.builtin.set_fact:
    "{{ item.name }}": "{{ item.value }}"
  delegate_to: "{{ item.host }}"
  delegate_facts: true
  loop: "{{ flodl_file.settings }}"
  loop_control:
    label: "{{ item.name }}"
