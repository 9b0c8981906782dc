---
- name: Join the private network
  ansible.builtin.include_tasks: join.yml
  when: flodl_file.hub is not none
