# The data and its network. Follow it with a recipe, such as --config clean.yaml.
data:
  class_path: TinyImageNetDataModule
  init_args: {batch_size: 128}
model:
  net: PreActResNet
