---
- name: Install libtorch
  flodl.cluster.libtorch:
    variant: "{{ flodl_libtorch_variant | default(omit) }}"
    home: "{{ flodl_libtorch_home | default(omit) }}"
    mirror: "{{ flodl_libtorch_mirror | default(omit) }}"
    wheel: "{{ flodl_libtorch_wheel | default(omit) }}"
    sha256: "{{ flodl_libtorch_sha256 | default(omit) }}"
    direct: "{{ flodl_libtorch_direct | default(omit) }}"
    devices: "{{ flodl_libtorch_devices | default(omit) }}"
    user: "{{ flodl_libtorch_user | default(omit) }}"
  register: flodl_libtorch_result
