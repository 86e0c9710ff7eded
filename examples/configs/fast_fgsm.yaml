# Fast FGSM training as in Wong et al. (2020), for cifar10.yaml.
model:
  optimizer:
    class_path: SGD
    init_args: {lr: 0.2, momentum: 0.9, weight_decay: 0.0005}
  lr_scheduler: TriangleSchedule
  attack:
    class_path: FGSM
    init_args: {eps: 8/255, step_size: 10/255, random_start: true}
trainer:
  max_epochs: 15
  callbacks:
    - class_path: AdversarialEvaluation
      init_args: {attack: PGD, max_val_batches: 8}
    - class_path: ModelCheckpoint
      init_args: {monitor: val_robust_top1, mode: max, filename: best}
