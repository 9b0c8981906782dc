---
- name: Build the training program
  flodl.cluster.source:
    from: "{{ flodl_source_from | default(omit) }}"
    cwd: "{{ flodl_source_cwd | default(omit) }}"
    build: "{{ flodl_source_build | default(omit) }}"
    bin: "{{ flodl_source_bin | default(omit) }}"
    identity_file: "{{ flodl_source_identity_file | default(omit) }}"
    ssh_options: "{{ flodl_source_ssh_options | default(omit) }}"
    env: "{{ flodl_source_env | default(omit) }}"
    home: "{{ flodl_source_home | default(omit) }}"
    user: "{{ flodl_source_user | default(omit) }}"
    stall_timeout: "{{ flodl_source_stall_timeout | default(omit) }}"
  register: flodl_source_result
