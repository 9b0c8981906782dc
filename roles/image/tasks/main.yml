---
- name: Check the builder
  flodl.cluster.builder:
    seal: "{{ flodl_seal | default(false) }}"
    this_machine: "{{ flodl_seal_this_machine | default(false) }}"
  register: flodl_builder

- name: Install the private network's programs
  flodl.cluster.packages:
    programs: "{{ flodl_builder.network_programs }}"
    headers: false
  when: flodl_file.hub is not none

- name: Install the GPU drivers that the file asks for
  flodl.cluster.drivers:

- name: Bake each variant
  ansible.builtin.include_tasks: variant.yml
  loop: "{{ flodl_builder.variants }}"
  loop_control:
    loop_var: flodl_variant
    label: "{{ flodl_variant.name }}"

- name: Install the agent and its units
  flodl.cluster.image:

# Last, since no new SSH login works after it.
- name: Seal the builder
  flodl.cluster.seal:
    this_machine: "{{ flodl_seal_this_machine | default(false) }}"
  when: flodl_seal | default(false) | bool
