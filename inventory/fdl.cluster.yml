# Two stages of a small model on this machine. It needs no root, sshd or GPU, and listens on loopback.
pipeline:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  nodes:
    - {addr: "127.0.0.1:9100", ckpt_dir: ~/.flodl/models/smol, precision: f32}
    - {addr: "127.0.0.1:9101", ckpt_dir: ~/.flodl/models/smol, precision: f32}
deploy:
  name: demo
