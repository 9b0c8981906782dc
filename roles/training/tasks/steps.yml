---
- name: Install what the job needs
  ansible.builtin.include_role:
    name: "flodl.cluster.{{ flodl_part }}"
    rolespec_validate: false # which would cost every host a task
  loop: "{{ flodl_agenda.preparing.get(inventory_hostname, []) | reject('eq', 'script') }}"
  loop_control:
    loop_var: flodl_part
  vars:
    flodl_file_is_read: true

- name: Prepare the script and its environment
  flodl.cluster.script:
  register: flodl_script
  when: "'script' in flodl_agenda.preparing.get(inventory_hostname, [])"
