---
- name: Make the host's own keys
  flodl.cluster.access: &recipe
    tunnel: "{{ flodl_access_tunnel | default(omit) }}"
    controller: "{{ flodl_access_controller | default(omit) }}"
    data_source: "{{ flodl_data_source | default(omit) }}"
    source: "{{ flodl_access_source | default(omit) }}"
    state: "{{ flodl_access_state | default(omit) }}"
    identity_file: "{{ flodl_identity_file | default(omit) }}"
    ssh_options: "{{ flodl_ssh_options | default(omit) }}"
    user: "{{ flodl_user | default(omit) }}"
    home: "{{ flodl_home | default(omit) }}"
  register: flodl_access_keys

- name: Authorize them at each far end
  flodl.cluster.access_grant:
    end: "{{ item }}"
    ssh_config: "{{ flodl_access_ssh_config | default(omit) }}"
  delegate_to: "{{ item.via or inventory_hostname }}"
  loop: "{{ flodl_access_keys.ends }}"
  loop_control:
    label: "{{ item.user }}@{{ item.host }}"
  throttle: 8 # sshd drops logins beyond ten at once
  register: flodl_access_grants

- name: Try the access as the service's user
  flodl.cluster.access:
    <<: *recipe
    grants: "{{ flodl_access_grants.results }}"
  when: flodl_access_keys.ends | length > 0
