# Ordinary training, for any dataset.
model:
  optimizer:
    class_path: SGD
    init_args: {lr: 0.1, momentum: 0.9, weight_decay: 0.0005}
  lr_scheduler:
    class_path: CosineSchedule
    init_args: {warmup: 0.025}
trainer:
  max_epochs: 200
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_top1, mode: max, filename: best}
