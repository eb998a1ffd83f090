# jobs/reddit.yaml on AWS, with Ray's cluster launcher: a head, and one host with four GPUs.
# Replace YOUR_IMAGE (built from deploy/Dockerfile), YOUR_AMI (Ubuntu with Docker, the NVIDIA driver and container
# toolkit), YOUR_BUCKET and two instance profiles:
#
# - YOUR_PROFILE, for the workers, may read and write the bucket.
# - YOUR_HEAD_PROFILE may do that too, and starts the workers: it needs AmazonEC2FullAccess, and iam:PassRole on
#   YOUR_PROFILE's role. The role that Ray would make for the head lacks iam:PassRole, so no worker could start.
#
# Then:
#
#   ray up deploy/cluster.yaml
#   ray exec deploy/cluster.yaml "python /opt/distgp/deploy/wait_for_hosts.py auto 2"
#   ray exec deploy/cluster.yaml "distgp run /opt/distgp/jobs/reddit.yaml --out s3://YOUR_BUCKET/reddit --address auto --workers 4 --device cuda"
#   ray down deploy/cluster.yaml
cluster_name: distgp
auth_mode: token
max_workers: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: YOUR_IMAGE
  container_name: distgp
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  # The head runs the driver. Without CPUs it gets neither trainers nor shards.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &ami YOUR_AMI
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  trainers:
    min_workers: 1
    max_workers: 1
    resources: {CPU: 48, GPU: 4}
    docker:
      worker_run_options: [--gpus all]
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *ami
      IamInstanceProfile: &profile {Name: YOUR_PROFILE}
      BlockDeviceMappings: *disk
  # For a graph that no host's memory holds, raise min_workers and the count of hosts above. Placement follows.
  shards:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      InstanceType: r6i.4xlarge
      ImageId: *ami
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

# Log in to a private image registry here.
initialization_commands: []
# The image has everything. Left out, these would install Ray and boto3 again.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# A second `ray up` finds the head running, and leaves it alone.
head_start_ray_commands:
  - ray health-check --address=localhost:6379 || ray start --head --port=6379 --num-cpus=0 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379
