# `ray up deploy/ray-cluster.yaml`, and then see docs/cloud.md. Fill in the three lines marked "yours".
cluster_name: procgen-kit
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: your-registry/procgen-kit:latest   # Yours: from deploy/Dockerfile, where nodes can pull it.
  container_name: procgen-kit
  pull_before_run: true

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}                     # It steers, and does not train.
    node_config:
      InstanceType: m5.xlarge
      ImageId: ami-00000000000000000        # Yours: Ubuntu with Docker.
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}
  worker:
    min_workers: 8                          # A sweep sizes itself to the nodes that it finds.
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g4dn.xlarge
      ImageId: ami-00000000000000000        # Yours: the same, with NVIDIA's driver and toolkit.
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: ray-autoscaler-v1}   # The head's, which can reach S3.
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}

setup_commands: []                          # The image has it all.
file_mounts: {}
cluster_synced_files: []
