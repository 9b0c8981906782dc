---
- name: Prepare for training
  ansible.builtin.include_tasks: prepare.yml
  when: flodl_plan.workload != 'pipeline'
