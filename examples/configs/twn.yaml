# Ternary Weight Networks (Li et al., 2016), for cifar10.yaml. Not run to the end; the authors report 92.56.
# This ConvNet has the widths of their VGG-7, but four convolutions for its six. The 160 epochs are our choice.
data:
  init_args: {batch_size: 100}
model:
  net:
    class_path: ConvNet
    init_args: {width: 128}
  optimizer:
    class_path: SGD
    init_args: {lr: 0.1, momentum: 0.9, weight_decay: 0.0001}
  lr_scheduler:
    class_path: StepSchedule
    init_args: {milestones: [0.5, 0.75]}  # epochs 80 and 120
trainer:
  max_epochs: 160
  callbacks:
    - class_path: BinarizeWeights
      init_args: {quantizer: TernaryQuantizer}
    - class_path: ModelCheckpoint
      init_args: {monitor: val_top1, mode: max, filename: best}
