---
has_launcher: true
trains: true
parts: [packages, access, libtorch, data, source]
