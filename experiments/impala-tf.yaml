# The same as rllib-ppo.yaml, in TensorFlow. run.sh installs TensorFlow when it is first needed.
impala-tf:
  extends: rllib-ppo.yaml
  config:
    model:
      custom_model: impala_cnn_tf
