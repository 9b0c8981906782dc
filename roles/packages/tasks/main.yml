---
# Two steps, so that a host that cannot install is heard before any other has changed.
- name: See which packages the host lacks
  flodl.cluster.packages: &needs
    programs: "{{ flodl_packages_programs | default(omit) }}"
    headers: "{{ flodl_packages_headers | default(omit) }}"
    libtorch: "{{ flodl_libtorch_variant | default(omit) }}"
    home: "{{ flodl_libtorch_home | default(omit) }}"
    user: "{{ flodl_packages_user | default(omit) }}"
    stall_timeout: "{{ flodl_packages_stall_timeout | default(omit) }}"
  check_mode: true
  diff: false
  changed_when: false
  register: flodl_packages_lacking

- name: Install them
  flodl.cluster.packages: *needs
  when: flodl_packages_lacking.packages | length > 0 and not flodl_packages_look_only | default(false)
