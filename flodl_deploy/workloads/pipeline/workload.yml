---
has_controller: true
serves: true
services: [flodl_runtime.serving, flodl_runtime.stage]
keys:
  standby_controller:
    type: object
    description: A pipeline's second controller, on another host. It takes over when the first is
      lost.
    required: [host]
    additionalProperties: false
    properties:
      host:
        $ref: '#/$defs/host'
        description: What nodes dial, or the name of one of the cluster's hosts.
      ssh:
        $ref: '#/$defs/sshAny'
        description: How to reach it.
  api_key_file:
    $ref: '#/$defs/line'
    description: A file on the control node that holds your own API key, plain or encrypted with
      Ansible Vault. Without one, the key is derived from the token.
    x-null: error
  api_key_env:
    type: string
    description: The name of a variable on the control node that holds your own API key.
    pattern: ^[A-Za-z_][A-Za-z0-9_]*$
    x-tidy: trim
    x-null: error
    x-expect: the name of a variable, such as FLODL_API_KEY, without $
  tls_cert_file:
    $ref: '#/$defs/line'
    description: A file on the control node with your own HTTPS certificate in PEM, followed by its
      chain. Without one, the certificate is derived from the token.
    x-null: error
  tls_key_file:
    $ref: '#/$defs/line'
    description: 'That certificate''s private key in PEM, with no passphrase: plain, or encrypted
      with Ansible Vault.'
    x-null: error
