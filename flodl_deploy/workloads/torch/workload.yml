---
has_controller: true
has_runs: true
trains: true
parts: [packages, access, data, script]
services: [flodl_runtime.training]
keys:
  requirements:
    type: array
    description: Packages for a `torch` script, besides those of its `requirements.txt`.
    items:
      $ref: '#/$defs/line'
  extras:
    type: array
    description: The extras to install of a `torch` script's [locked project](environment.md#a-locked-project).
    items:
      type: string
      pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$(?!\n)
      x-expect: the name of an extra
  python:
    $ref: '#/$defs/rooted'
    description: 'A Python, or its environment''s folder, that [every host already has](environment.md#an-environment-that-hosts-have).
      A `torch` script runs in it. Unset: a deploy builds one.'
  secrets:
    type: array
    description: The names of variables that go from the control node's environment to a `torch`
      script, [and to no log](environment.md#secrets).
    maxItems: 256
    uniqueItems: true
    items:
      type: string
      not:
        type: string
        pattern: '[^A-Za-z0-9_]|^[0-9]|^(|PATH|FLODL_INTERNAL_.*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|FLODL_HOST_NAME|FDL_ENV)$'
        x-why: is not the name of a variable, or is a reserved one
        x-fix: Give only a name, such as WANDB_API_KEY, and export its value where you run fdl-deploy.
  launcher:
    type: string
    description: '[A command](launcher.md) that each host runs in place of torchrun. The script and
      its arguments are added to it.'
    pattern: ^[^\u0000]*$
    maxLength: 65536
    x-expect: a command, as one text
  max_tries:
    type: integer
    description: How often a `torch` script may fail before its run has failed.
    minimum: 1
    maximum: 1000000
    default: 3
  stop_timeout:
    type: integer
    description: Seconds that a `torch` script has to save and end after SIGTERM, at [a planned stop](resume.md#planned-stops).
    minimum: 1
    maximum: 3600
    default: 120
  hang_timeout:
    type: integer
    description: Seconds without progress after which a `torch` run counts as [hung](runs.md#hangs).
      0 turns the watch off.
    minimum: 0
    maximum: 1000000
    default: 600
  hang_restart:
    type: boolean
    description: Stop a hung run's ranks and form the cohort again, as after a failure.
    default: false
