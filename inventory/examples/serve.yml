# A model's layers over two hosts.
pipeline:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  nodes:
    - {addr: "h1:9100", ssh: op@h1, ckpt_dir: ~/models/smol, max_ram_gb: 2}
    - {addr: "h2:9100", ssh: op@h2, ckpt_dir: ~/models/smol}
