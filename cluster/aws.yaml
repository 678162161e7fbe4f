# Ray's VM launcher. Set the two images, then:
#   ray get-auth-token --generate >/dev/null && ray up cluster/aws.yaml
#   ray dashboard cluster/aws.yaml    # forwards 127.0.0.1:8265 over SSH, for `hgclr submit`
# The launcher exposes only SSH. Give the nodes' instance profile access to your bucket.
cluster_name: hgclr
max_workers: 2
provider:
  type: aws
  region: us-east-1
auth:
  ssh_user: ubuntu
docker:
  image: REGISTRY/hgclr-dist:TAG
  container_name: hgclr
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &ami AMI_WITH_DOCKER_AND_NVIDIA_DRIVER
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}]
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {}
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
setup_commands: [] # The image contains all dependencies.
head_setup_commands:
  - pip install --user boto3
head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
