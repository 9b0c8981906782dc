---
- name: Provide the data
  flodl.cluster.data:
    data_path: "{{ flodl_data_path | default(omit) }}"
    data_source: "{{ flodl_data_source | default(omit) }}"
    timeout: "{{ flodl_data_timeout | default(omit) }}"
    state: "{{ flodl_data_state | default(omit) }}"
    identity_file: "{{ flodl_identity_file | default(omit) }}"
    ssh_options: "{{ flodl_ssh_options | default(omit) }}"
    user: "{{ flodl_user | default(omit) }}"
    home: "{{ flodl_home | default(omit) }}"
  register: flodl_data
