---
- name: Survey what the builder already has
  flodl.cluster.survey:
    host: "{{ flodl_variant.host }}"
  register: flodl_survey

- name: Plan the variant
  flodl.cluster.image_plan:
    variant: "{{ flodl_variant.name }}"
  register: flodl_plan

- name: Create the folders that only root can
  flodl.cluster.folders:

- name: Install missing programs and headers
  flodl.cluster.packages:
    libtorch: "{{ flodl_variant.libtorch or omit }}"

- name: Trust the far ends' host keys
  flodl.cluster.access:
    step: trust
    host: "{{ flodl_variant.host }}"
    host_keys: "{{ flodl_builder.host_keys }}"

- name: Install libtorch
  flodl.cluster.libtorch:
    variant: "{{ flodl_variant.libtorch }}"
    devices: [] # the builder's GPUs say nothing of a clone's
    case: "{{ flodl_variant.case }}"
  register: flodl_libtorch_result
  when: "'libtorch' in flodl_file.parts"

- name: Build the environment
  flodl.cluster.environment:
    host: "{{ flodl_variant.host }}"

- name: Build the training program
  flodl.cluster.source:
    host: "{{ flodl_variant.host }}"
    case: "{{ flodl_variant.case }}"
  when: "'source' in flodl_file.parts"

- name: Prepare the script and its environment
  flodl.cluster.script:
    host: "{{ flodl_variant.host }}"
    builds: ["{{ flodl_variant.name }}"]
  when: "'script' in flodl_file.parts"
