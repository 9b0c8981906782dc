---
# Without deploy.drivers this play has no host, and so costs a run nothing.
- name: Install the GPU drivers
  hosts: "{{ query('flodl.cluster.hosts', drivers=true) }}"
  gather_facts: false
  strategy: linear
  any_errors_fatal: true
  vars:
    flodl_takes_lock: true
  tasks:
    - name: Drivers
      ansible.builtin.include_role: {name: flodl.cluster.drivers, rolespec_validate: false}

# A role's `main` runs the roles that it builds on first. Here they have run, so each is entered at its steps.
- name: Look at every host, and plan
  hosts: "{{ query('flodl.cluster.hosts', after_drivers=true) }}"
  gather_facts: false
  strategy: linear
  any_errors_fatal: true # so no host changes unless all that answer can
  vars:
    flodl_probe_before_deploy: true
    flodl_probe_spare_dead: true
    flodl_surveys_early: true
    flodl_takes_lock: true
  tasks:
    - name: Probe
      ansible.builtin.import_role: {name: flodl.cluster.probe, tasks_from: look}

    - name: Plan
      ansible.builtin.import_role: {name: flodl.cluster.plan, tasks_from: steps}

    - name: Roster
      ansible.builtin.import_role: {name: flodl.cluster.roster, rolespec_validate: false}

    # Ansible judges `end_play` once, and any other step, even a skipped one, for each host.
    - name: Pass over the supply if no host lacks anything
      ansible.builtin.meta: end_play
      when: flodl_agenda.prepared

    - name: Network
      ansible.builtin.import_role: {name: flodl.cluster.network, tasks_from: steps}

    - name: Supply
      ansible.builtin.import_role: {name: flodl.cluster.supply, tasks_from: steps}

- name: Prepare each host at its own pace
  hosts: "{{ query('flodl.cluster.hosts', after_drivers=true) }}"
  gather_facts: false
  strategy: free
  tasks:
    - name: Prepare nothing if no host lacks anything
      ansible.builtin.meta: end_play
      when: flodl_agenda.prepared | default(false)

    - name: Pass over a host that lacks nothing
      ansible.builtin.meta: end_host
      when: inventory_hostname not in flodl_agenda.preparing | default([])

    - name: Fail a host that did not answer
      flodl.cluster.probe_gate:
      when: inventory_hostname in flodl_agenda.dead

    - name: Training
      ansible.builtin.import_role: {name: flodl.cluster.training, tasks_from: steps}

    - name: Runtime
      ansible.builtin.import_role: {name: flodl.cluster.runtime, tasks_from: steps}

    - name: Weights
      ansible.builtin.import_role: {name: flodl.cluster.weights, tasks_from: steps}

    - name: Release
      ansible.builtin.import_role: {name: flodl.cluster.agent, tasks_from: stage}

- name: Switch, and give the verdict
  hosts: "{{ query('flodl.cluster.hosts', after_drivers=true) }}"
  gather_facts: false
  strategy: linear
  any_errors_fatal: true
  tasks:
    - name: End a run in which every host has joined and nothing has changed
      when: flodl_agenda.idle | default(false) and not flodl_roster.due
      block:
        - name: Give the verdict
          flodl.cluster.verdict:
          run_once: true # noqa: run-once[task]

        - name: End the run
          ansible.builtin.meta: end_play

    - name: Restart nothing unless every host that is needed is prepared
      ansible.builtin.meta: end_host
      when: >-
        flodl_agenda is not defined
        or flodl_agenda.needed | difference(ansible_play_hosts) | length > 0
        or flodl_survey.left_out is defined

    - name: Second probe
      ansible.builtin.import_role: {name: flodl.cluster.training, tasks_from: prove}

    - name: Switch
      ansible.builtin.import_role: {name: flodl.cluster.agent, tasks_from: switch}

    - name: Wait
      ansible.builtin.import_role: {name: flodl.cluster.verdict, tasks_from: steps}

    - name: Verdict
      ansible.builtin.import_role: {name: flodl.cluster.verdict, tasks_from: judge}
