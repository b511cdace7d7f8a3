# Sixteen A2 NPUs: one node of eight in each of two racks. For `--cluster`.
device: Ascend910B3
devices_per_node: 8
racks: {a: 1, b: 1}
