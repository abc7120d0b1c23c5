AWSTemplateFormatVersion: "2010-09-09"
Description: A queue of spot instances, a bucket and an image repository, for procgen-kit's sweeps.

Parameters:
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: The subnets for the instances, which must be able to reach S3 and ECR.
  Vpc:
    Type: AWS::EC2::VPC::Id
  InstanceType:
    Type: String
    Default: g4dn.xlarge
  Market:
    Type: String
    Default: SPOT
    AllowedValues: [SPOT, EC2]
  MaxVcpus:
    Type: Number
    Default: 64

Conditions:
  OnSpot: !Equals [!Ref Market, SPOT]

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true

  Repository:
    Type: AWS::ECR::Repository

  NoWayIn:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Outbound only
      VpcId: !Ref Vpc

  InstanceRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns:
        - !Sub arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonEC2ContainerServiceforEC2Role

  InstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref InstanceRole]

  JobRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ecs-tasks.amazonaws.com}}
      Policies:
        - PolicyName: runs
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: s3:ListBucket, Resource: !GetAtt Bucket.Arn}
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject]
                Resource: !Sub ${Bucket.Arn}/*

  ExecutionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ecs-tasks.amazonaws.com}}
      ManagedPolicyArns:
        - !Sub arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonECSTaskExecutionRolePolicy
      Policies:
        - PolicyName: secrets
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:procgen-kit/*
              - Effect: Allow
                Action: ssm:GetParameters
                Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/procgen-kit/*

  Template:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        BlockDeviceMappings:
          - {DeviceName: /dev/xvda, Ebs: {VolumeSize: 100, VolumeType: gp3}}
        # On a spot interruption notice, draining keeps new jobs away but does not stop running
        # jobs. watch-spot-notice sends each job SIGTERM, so it has two minutes to save a checkpoint.
        UserData: !Base64 |
          MIME-Version: 1.0
          Content-Type: multipart/mixed; boundary="==END=="

          --==END==
          Content-Type: text/x-shellscript; charset="us-ascii"

          #!/bin/bash
          echo ECS_ENABLE_SPOT_INSTANCE_DRAINING=true >> /etc/ecs/ecs.config
          echo ECS_CONTAINER_STOP_TIMEOUT=90s >> /etc/ecs/ecs.config

          cat > /usr/local/bin/watch-spot-notice <<'SCRIPT'
          metadata=http://169.254.169.254/latest
          while sleep 5; do
            token=$(curl -sf -m 2 -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$metadata/api/token")
            if curl -sf -m 2 -H "X-aws-ec2-metadata-token: $token" "$metadata/meta-data/spot/instance-action"; then
              for job in $(docker ps --quiet --filter label=com.amazonaws.ecs.task-arn); do
                docker kill --signal TERM "$job"
              done
            fi
          done
          SCRIPT
          systemd-run --no-block --unit watch-spot-notice /bin/sh /usr/local/bin/watch-spot-notice

          --==END==--

  Instances:
    Type: AWS::Batch::ComputeEnvironment
    Properties:
      Type: MANAGED
      ComputeResources:
        Type: !Ref Market
        AllocationStrategy: !If [OnSpot, SPOT_PRICE_CAPACITY_OPTIMIZED, BEST_FIT_PROGRESSIVE]
        MinvCpus: 0
        MaxvCpus: !Ref MaxVcpus
        InstanceTypes: [!Ref InstanceType]
        InstanceRole: !GetAtt InstanceProfile.Arn
        LaunchTemplate:
          LaunchTemplateId: !Ref Template
          Version: !GetAtt Template.LatestVersionNumber
        Subnets: !Ref Subnets
        SecurityGroupIds: [!Ref NoWayIn]

  Queue:
    Type: AWS::Batch::JobQueue
    Properties:
      Priority: 1
      ComputeEnvironmentOrder:
        - {Order: 1, ComputeEnvironment: !Ref Instances}

Outputs:
  Region: {Value: !Ref AWS::Region}
  Queue: {Value: !Ref Queue}
  Image: {Value: !Sub "${Repository.RepositoryUri}:latest"}
  Storage: {Value: !Sub "s3://${Bucket}/sweeps"}
  JobRole: {Value: !GetAtt JobRole.Arn}
  ExecutionRole: {Value: !GetAtt ExecutionRole.Arn}
