---
- name: Pass over a host whose standing the survey saw, in a run that changed nothing
  ansible.builtin.meta: end_role
  when: inventory_hostname in flodl_agenda.standing

- name: Wait for the cluster
  when:
    - flodl_plan.until != 'ready'
    - not ansible_check_mode
  block:
    - name: Wait until the controller lists this host
      flodl.cluster.wait:
        until: "{{ flodl_plan.until }}"
      register: flodl_joined
      when: flodl_file.serves and inventory_hostname in flodl_plan.hosts

    - name: Pass one token through the pipeline
      flodl.cluster.wait:
        until: "{{ 'serving' if flodl_plan.until == 'joined' else 'released' }}"
      register: flodl_answer
      when:
        - inventory_hostname == flodl_plan.witness
        - flodl_joined.absent | intersect(flodl_file.outside) | length == 0

    - name: Wait to be admitted for training
      flodl.cluster.admission:
      register: flodl_admitted
      when: not flodl_file.serves and inventory_hostname in flodl_plan.hosts
  rescue:
    - name: Restore the old version
      ansible.builtin.include_role:
        name: flodl.cluster.agent
        tasks_from: rollback

- name: Record the release as good, and remove what it no longer needs
  flodl.cluster.tidy:
  when:
    - flodl_survey.untidy or inventory_hostname in flodl_plan.switching or inventory_hostname in flodl_agenda.preparing
    - flodl_plan.until != 'ready'
    - inventory_hostname in flodl_plan.hosts or flodl_survey.good is not none

- name: Remove a private network that the file no longer asks for
  flodl.cluster.network:
    state: unused
  when:
    - flodl_file.hub is none
    - flodl_survey.network | default(false)

- name: Stop the tunnel's key from forwarding, once no release here needs that
  ansible.builtin.include_role:
    name: flodl.cluster.access
    rolespec_validate: false # which would cost every host a task
  vars:
    flodl_file_is_read: true
  when:
    - flodl_access_keys.forwards | default(flodl_plan.force and flodl_survey.training | default(false))
    - not ansible_check_mode
