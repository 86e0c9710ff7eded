# A narrower cifar10_fast.yaml, which fits into a Cortex-M4.
data:
  class_path: CIFAR10DataModule
  init_args:
    batch_size: 128
    val_split: 2000
    augment:
      - class_path: torchvision.transforms.v2.RandomCrop
        init_args: {size: 32, padding: 2, padding_mode: reflect}
      - class_path: torchvision.transforms.v2.RandomHorizontalFlip
model:
  net:
    class_path: CompactNet
    init_args: {widths: [32, 96, 128]}
  optimizer:
    class_path: SGD
    init_args: {lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 0.0004}
  lr_scheduler:
    class_path: TriangleSchedule
    init_args: {peak: 0.12}
  label_smoothing: 0.15
trainer:
  max_epochs: 24
  devices: 1
  default_root_dir: runs/cifar10_tiny
  callbacks:
    - class_path: Quantize
      init_args: {weights: 1, activations: 4, start: 0.55, binary_first: true}
    - class_path: TemplateCheckpoint
      init_args: {template: runs/cifar10_tiny/model.%.pt, unit: epoch, keep_last: 2}
