---
- name: Look
  ansible.builtin.import_tasks: look.yml

- name: Report
  flodl.cluster.probe_step:
    step: report
  register: flodl_probe_verdict

- name: Pass a host that is ready
  ansible.builtin.meta: end_role
  when: ansible_facts.flodl_report.ready and flodl_probe_verdict.further | length == 0

- name: Find what a deploy would refuse, and run work on the hosts
  ansible.builtin.include_tasks: "{{ flodl_probe_part }}.yml"
  loop: "{{ flodl_probe_verdict.further }}"
  loop_control:
    loop_var: flodl_probe_part

- name: Stop at a host that is not ready
  flodl.cluster.probe_gate:
    before_deploy: "{{ flodl_probe_before_deploy | bool }}"
    spare_dead: "{{ flodl_probe_spare_dead | bool }}"
  when: not ansible_facts.flodl_report.ready
