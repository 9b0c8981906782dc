---
services: [flodl_deploy.workloads.hello.host]
keys:
  hello_port: {$ref: "#/$defs/port", description: Where each host answers on its loopback., default: 8080}
  hello_text: {type: string, description: What it answers., default: hello}
