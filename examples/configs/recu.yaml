# ReCU (Xu et al., 2021), fully binary, for cifar10.yaml. Not run to the end; the authors report 87.5.
# With --model.net.depth 18 it is their ResNet-18, at 92.8.
data:
  init_args: {batch_size: 256}
model:
  net:
    class_path: BinaryResNet
    init_args: {depth: 20, gradient: recu, downsample: average}
  optimizer:
    class_path: SGD
    init_args: {lr: 0.1, momentum: 0.9, weight_decay: 0.0005}
  lr_scheduler:
    class_path: CosineSchedule
    init_args: {warmup: 0.00833}  # 5 epochs
trainer:
  max_epochs: 600
  callbacks:
    - class_path: BinarizeWeights
      init_args: {quantizer: ReCUQuantizer}
    - class_path: ModelCheckpoint
      init_args: {monitor: val_top1, mode: max, filename: best}
