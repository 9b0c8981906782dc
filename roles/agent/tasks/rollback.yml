---
# In the order of a switch. No step fails before the last, which says why the run has.
- name: Restore the old version
  when: inventory_hostname in flodl_plan.fallback.hosts and not ansible_check_mode
  block:
    - name: Restore the controller's host
      flodl.cluster.rollback:
      register: flodl_rollback_first
      when: inventory_hostname == flodl_plan.fallback.first

    - name: Restore the other hosts
      flodl.cluster.rollback:
      register: flodl_rollback_others
      when: inventory_hostname not in [flodl_plan.fallback.first, flodl_plan.fallback.last]

    - name: Restore the host that goes last
      flodl.cluster.rollback:
      register: flodl_rollback_last
      when: inventory_hostname == flodl_plan.fallback.last

    - name: Wait until the old version has joined
      flodl.cluster.rollback:
        step: join
      register: flodl_rollback_join
      when: flodl_plan.fallback.hosts[inventory_hostname] is not none

    - name: Pass one token through the old pipeline
      flodl.cluster.rollback:
        step: serve
      register: flodl_rollback_serve
      when: inventory_hostname == flodl_plan.fallback.first

- name: Fail, and say what runs now
  flodl.cluster.rollback:
    step: report
  run_once: true # noqa: run-once[task]
