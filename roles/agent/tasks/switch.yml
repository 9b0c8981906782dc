---
- name: Pass over a cluster that runs as planned
  ansible.builtin.meta: end_role
  when: flodl_plan.switching | length == 0

- name: Switch to the release
  when:
    - flodl_plan.until != 'ready'
    - inventory_hostname in flodl_plan.switching
  block:
    - name: Keep the requests in flight safe
      flodl.cluster.wait:
        until: "{{ 'held' if flodl_plan.force or flodl_plan.keeps_controller | default(false) else 'idle' }}"

    # First, so that no node of the new release meets a controller of the old one.
    - name: Run the controller's host
      flodl.cluster.services:
      when: inventory_hostname in [flodl_plan.witness] + flodl_plan.controllers | default([])

    - name: Run the other hosts
      flodl.cluster.services:
      when:
        - inventory_hostname not in [flodl_plan.witness, flodl_plan.last]
        - inventory_hostname not in flodl_plan.controllers | default([])

    - name: Run the host that goes last
      flodl.cluster.services:
      when: inventory_hostname == flodl_plan.last
  rescue:
    - name: Restore the old version
      ansible.builtin.include_tasks: rollback.yml
