# PGD training as in Rice et al. (2020), for cifar10.yaml or cifar100.yaml.
model:
  optimizer:
    class_path: SGD
    init_args: {lr: 0.1, momentum: 0.9, weight_decay: 0.0005}
  lr_scheduler:
    class_path: StepSchedule
    init_args: {milestones: [0.5, 0.75], gamma: 0.1}
  attack:
    class_path: PGD
    init_args: {eps: 8/255, step_size: 2/255, steps: 10}
trainer:
  max_epochs: 200
  callbacks:
    - class_path: AdversarialEvaluation
      init_args: {attack: PGD, max_val_batches: 8}
    - class_path: ModelCheckpoint
      init_args: {monitor: val_robust_top1, mode: max, filename: best}
