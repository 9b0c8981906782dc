---
- name: Pass over a cluster without a private network
  ansible.builtin.meta: end_role
  when: flodl_file.hub is none

- name: Join the private network
  ansible.builtin.include_tasks: join.yml
