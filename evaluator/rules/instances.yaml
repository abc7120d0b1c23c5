# The AWS instance types that the rules can name. `tflops` is the GPU's peak fp32 throughput.
g4dn.xlarge:
  vcpus: 4
  memory_gib: 16
  gpu: {name: T4, memory_gib: 15, tflops: 8.1}   # The T4 is advertised as 16 GB.
m5.xlarge:
  vcpus: 4
  memory_gib: 16
p3.2xlarge:               # Used by the 2020 competition, with a memory limit of 60 GB.
  vcpus: 8
  memory_gib: 55.9
  gpu: {name: V100, memory_gib: 15, tflops: 15.7}
