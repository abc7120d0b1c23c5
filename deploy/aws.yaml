# Settings for `./run.sh batch submit`. Copy the first six values from the outputs of the
# CloudFormation stack in batch-stack.yaml. See docs/cloud.md.
region: us-east-1
queue: procgen-kit
image: 123456789012.dkr.ecr.us-east-1.amazonaws.com/procgen-kit:latest
storage: s3://your-bucket/sweeps
job_role: arn:aws:iam::123456789012:role/your-job-role
execution_role: arn:aws:iam::123456789012:role/your-execution-role

instance: g4dn.xlarge     # Only for the cost estimate. The queue decides the actual instance type.
vcpus: 4
memory_gib: 14            # Less than the instance's 16 GiB, because ECS reserves some memory.
gpus: 1
time_limit_s: 9000        # The time limit for each attempt at a job.
attempts: 5

# secrets:
#   WANDB_API_KEY: arn:aws:secretsmanager:us-east-1:123456789012:secret:procgen-kit/wandb-AbCdEf
