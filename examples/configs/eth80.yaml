# The data and its network. Follow it with a recipe, such as --config clean.yaml.
data:
  class_path: ETH80DataModule
  init_args: {batch_size: 32}
model:
  net: ConvNet
