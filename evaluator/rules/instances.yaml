# The AWS instances whose limits can be enforced. `tflops` is the GPU's fp32 peak.
g4dn.xlarge:
  vcpus: 4
  memory_gib: 16
  gpu: {name: T4, memory_gib: 15, tflops: 8.1}   # Sold as 16 GB.
m5.xlarge:
  vcpus: 4
  memory_gib: 16
p3.2xlarge:               # The 2020 rounds' own, whose limit was 60 GB.
  vcpus: 8
  memory_gib: 55.9
  gpu: {name: V100, memory_gib: 15, tflops: 15.7}
