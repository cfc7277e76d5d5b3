device:
  preset: h100-80gb
  memory: 80GB
nodes: 4
devices_per_node: 8
intra_node: 450 GB/s
inter_node:
  bandwidth: 400 Gb/s
  latency: 10 us
