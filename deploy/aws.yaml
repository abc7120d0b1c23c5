# For `./run.sh batch submit`. The first six are outputs of batch-stack.yaml: see docs/cloud.md.
region: us-east-1
queue: procgen-kit
image: 123456789012.dkr.ecr.us-east-1.amazonaws.com/procgen-kit:latest
storage: s3://your-bucket/sweeps
job_role: arn:aws:iam::123456789012:role/your-job-role
execution_role: arn:aws:iam::123456789012:role/your-execution-role

instance: g4dn.xlarge     # For the estimate of the cost. The queue decides what really runs.
vcpus: 4
memory_gib: 14            # Under the instance's 16, some of which ECS keeps.
gpus: 1
time_limit_s: 9000        # For each attempt.
attempts: 5

# secrets:
#   WANDB_API_KEY: arn:aws:secretsmanager:us-east-1:123456789012:secret:procgen-kit/wandb-AbCdEf
