---
# The lab's preparation with Ansible's own modules, in as few tasks as it takes. Where two ways are usual, it
# takes the cheaper. It needs the variables far, archive, build and token.
- name: Prepare hosts for training
  hosts: all
  gather_facts: false
  vars:
    peer: stock
    root: /opt/stock
    port: 21337
    member: "{{ peer }}-{{ inventory_hostname }}"
    packages: [gcc, git, sshfs, unzip]
  tasks:
    - name: Check that the GPU answers
      ansible.builtin.command: nvidia-smi -L
      changed_when: false

    - name: Look for the packages # apt would load its whole cache to find them installed
      ansible.builtin.command: dpkg-query --status {{ packages | join(' ') }}
      register: installed
      changed_when: false
      failed_when: false

    - name: Install the packages
      ansible.builtin.apt:
        name: "{{ packages }}"
      when: installed.rc != 0

    - name: Create the mount point, and the folder above it
      ansible.builtin.file:
        path: "{{ root }}/data"
        state: directory

    - name: Make the host's key
      ansible.builtin.user:
        name: root
        generate_ssh_key: true
        ssh_key_type: ed25519
        ssh_key_file: "{{ root }}/key"
      register: account

    - name: Authorize all keys at the far end
      ansible.builtin.blockinfile:
        path: /home/op/.ssh/authorized_keys
        marker: "# {mark} {{ peer }}"
        block: "{{ ansible_play_hosts | map('extract', hostvars, ['account', 'ssh_public_key']) | join('\n') }}"
      delegate_to: "{{ far }}"
      run_once: true

    - name: Say how to reach the far end
      ansible.builtin.template:
        src: ssh_config.j2
        dest: "{{ root }}/ssh_config"
        mode: "0644"

    - name: Install libtorch
      ansible.builtin.unarchive:
        src: "{{ archive }}"
        remote_src: true
        dest: "{{ root }}"
        creates: "{{ root }}/libtorch/lib/libtorch.so"

    - name: Check the source out
      ansible.builtin.git:
        repo: far:/home/op/train
        version: v1
        dest: "{{ root }}/source"
        ssh_opts: -F {{ root }}/ssh_config
      throttle: 8 # the far sshd turns away more than 10 logins at once
      register: source

    - name: Build the program
      ansible.builtin.shell:
        cmd: "{{ build }}"
        chdir: "{{ root }}/source"
      environment:
        LIBTORCH_PATH: "{{ root }}/libtorch"
      when: source is changed

    - name: Write the mount's unit
      ansible.builtin.template:
        src: data.service.j2
        dest: /etc/systemd/system/{{ peer }}-data.service
        mode: "0644"
      register: data_unit

    - name: Keep the data mounted
      ansible.builtin.systemd_service:
        name: "{{ peer }}-data"
        state: "{{ 'restarted' if data_unit is changed else 'started' }}"
        daemon_reload: "{{ data_unit is changed }}"
        enabled: true

    - name: Write the agent's script, with the token
      ansible.builtin.template:
        src: agent.sh.j2
        dest: "{{ root }}/agent.sh"
        mode: "0700"
      register: script

    - name: Write the agent's unit
      ansible.builtin.template:
        src: agent.service.j2
        dest: /etc/systemd/system/{{ peer }}-agent.service
        mode: "0644"
      register: agent_unit

    - name: Keep the agent running
      ansible.builtin.systemd_service:
        name: "{{ peer }}-agent"
        state: "{{ 'restarted' if [source, script, agent_unit] | select('changed') | list else 'started' }}"
        daemon_reload: "{{ agent_unit is changed }}"
        enabled: true

    - name: Wait until the launcher lists every host
      ansible.builtin.uri:
        url: http://127.0.0.1:1337/state.json
        return_content: true
      delegate_to: "{{ far }}"
      run_once: true
      register: state
      until: >-
        ansible_play_hosts | map('regex_replace', '^', peer ~ '-')
        is subset((state.content | from_json).members | map(attribute='host') | list)
      retries: 30
      delay: 1
