---
- name: Deploy the cluster
  ansible.builtin.import_playbook: flodl.cluster.deploy
