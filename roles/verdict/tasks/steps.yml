---
- name: Wait for the pipeline
  when:
    - flodl_plan.workload == 'pipeline'
    - flodl_plan.until != 'ready'
    - inventory_hostname in flodl_plan.hosts
    - not ansible_check_mode
  block:
    - name: Wait until the controller lists this host
      flodl.cluster.wait:
        until: "{{ flodl_plan.until }}"
      register: flodl_joined

    - name: Pass one token through the pipeline
      flodl.cluster.wait:
        until: serving
      register: flodl_answer
      when:
        - flodl_plan.until == 'joined'
        - inventory_hostname == flodl_plan.witness
        - flodl_joined.absent | intersect(flodl_file.outside) | length == 0

- name: Wait to be admitted for training
  flodl.cluster.admission:
  register: flodl_admitted
  when:
    - flodl_plan.workload in ['flodl', 'torch']
    - flodl_plan.until != 'ready'
    - inventory_hostname in flodl_plan.hosts
    - not ansible_check_mode

- name: Remove what the release no longer needs
  flodl.cluster.tidy:
  when:
    - flodl_joined is not skipped or flodl_admitted is not skipped
    - flodl_survey.untidy or (flodl_survey.active is not none and inventory_hostname in flodl_plan.switching)

- name: Remove a private network that the file no longer asks for
  flodl.cluster.network:
    state: unused
  when:
    - flodl_file.hub is none
    - flodl_survey.network | default(false)

- name: Give the verdict
  flodl.cluster.verdict:
  run_once: true # noqa: run-once[task]
