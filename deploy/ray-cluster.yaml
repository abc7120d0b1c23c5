# A Ray cluster on EC2. Edit the three lines marked "Fill in", then start the cluster from
# the submission's folder with `ray up deploy/ray-cluster.yaml`. See docs/cloud.md.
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
  image: your-registry/procgen-kit:latest   # Fill in: deploy/Dockerfile's image, pullable by nodes.
  container_name: procgen-kit
  pull_before_run: true

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}                     # The head node schedules runs but does not train.
    node_config:
      InstanceType: m5.xlarge
      ImageId: ami-00000000000000000        # Fill in: an Ubuntu AMI with Docker.
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}
  worker:
    min_workers: 8                          # A sweep sizes itself to the nodes that are up at its start.
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g4dn.xlarge
      ImageId: ami-00000000000000000        # Fill in: Ubuntu, Docker, NVIDIA's toolkit, driver 580+.
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: ray-autoscaler-v1}   # The head node's profile, which can access S3.
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}

setup_commands: []                          # The image already has everything installed.
file_mounts: {/root/submission: .}          # Run `ray up` again to copy later edits.
rsync_exclude: ["**/.git"]
rsync_filter: [.gitignore]                  # Leaves out .venv, outputs and evaluations.
cluster_synced_files: []
