# The float twin of mnist_binary.yaml.
data:
  class_path: MNISTDataModule
  init_args: {batch_size: 128, val_split: 2000}
model:
  net:
    class_path: ConvNet
    init_args: {width: 24}
  optimizer:
    class_path: Adam
    init_args: {lr: 0.003}
  lr_scheduler: CosineSchedule
  label_smoothing: 0.1
trainer:
  max_epochs: 5
  default_root_dir: runs/mnist_float
  callbacks:
    - class_path: TemplateCheckpoint
      init_args: {template: runs/mnist_float/model.%.pt, unit: epoch}
