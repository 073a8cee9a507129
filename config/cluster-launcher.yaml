# The start commands for Ray's cluster launcher: put these two keys in the file that you give to
# `ray up`, and install nodectl beside Ray in its setup_commands. With the shim you need
# neither: see docs/guides/ray-up.md.
#
# `ray up` looks for the words "ray start" here, and wrongly warns that Ray will not be started.
head_start_ray_commands:
  - nodectl stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    nodectl start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - nodectl stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    nodectl start --address="$RAY_HEAD_IP:6379"
