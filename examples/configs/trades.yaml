# TRADES (Zhang et al., 2019), for cifar10.yaml or cifar100.yaml. Not run to the end.
# The paper's network is --model.net WideResNet --model.net.depth 34.
model:
  optimizer:
    class_path: SGD
    init_args: {lr: 0.1, momentum: 0.9, weight_decay: 0.0002}
  lr_scheduler:
    class_path: StepSchedule
    init_args: {milestones: [0.75, 0.9], gamma: 0.1}
  objective:
    class_path: TRADES
    init_args:
      beta: 6.0
      attack:
        class_path: PGD
        init_args: {eps: 8/255, step_size: 2/255, steps: 10}
trainer:
  max_epochs: 100
  callbacks:
    - class_path: AdversarialEvaluation
      init_args: {attack: PGD, max_val_batches: 8}
    - class_path: ModelCheckpoint
      init_args: {monitor: val_robust_top1, mode: max, filename: best}
