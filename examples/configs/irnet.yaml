# IR-Net (Qin et al., 2020), fully binary, for cifar10.yaml. Not run to the end; the authors report 86.5.
model:
  net:
    class_path: BinaryResNet
    init_args: {depth: 20, gradient: irnet, downsample: stride}
  optimizer:
    class_path: SGD
    init_args: {lr: 0.1, momentum: 0.9, weight_decay: 0.0001}
  lr_scheduler:
    class_path: CosineSchedule
    init_args: {warmup: 0}
trainer:
  max_epochs: 400
  callbacks:
    - class_path: BinarizeWeights
      init_args: {quantizer: IRNetQuantizer}
    - class_path: ModelCheckpoint
      init_args: {monitor: val_top1, mode: max, filename: best}
