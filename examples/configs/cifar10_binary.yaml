# Binary weights on CIFAR-10, on a CPU. Only the first and the last layer are real.
# On a CPU with bfloat16 instructions, `fit --trainer.precision bf16-mixed` is faster.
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
  net: CompactNet
  optimizer:
    class_path: SGD
    init_args: {lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 0.0004}
  lr_scheduler:
    class_path: TriangleSchedule
    init_args: {peak: 0.12}
  label_smoothing: 0.15
trainer:
  max_epochs: 18
  devices: 1
  default_root_dir: runs/cifar10_binary
  callbacks:
    - class_path: BinarizeWeights
      init_args: {start: 0.55, binary_first: true, mean_center: false}
    - class_path: TemplateCheckpoint
      init_args: {template: runs/cifar10_binary/model.%.pt, unit: epoch, keep_last: 2}
