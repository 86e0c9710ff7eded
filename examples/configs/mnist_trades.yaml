# TRADES (Zhang et al., 2019) on MNIST, with a budget of 0.3, in two epochs.
data:
  class_path: MNISTDataModule
  init_args: {batch_size: 64, val_split: 2000}
model:
  net: ConvNet
  optimizer:
    class_path: Adam
    init_args: {lr: 0.003}
  lr_scheduler: CosineSchedule
  objective:
    class_path: TRADES
    init_args:
      beta: 6.0
      attack:
        class_path: PGD
        init_args: {eps: 0.3, step_size: 0.075, steps: 7}
trainer:
  max_epochs: 2
  default_root_dir: runs/mnist_trades
  callbacks:
    - class_path: AdversarialEvaluation
      init_args:
        max_val_batches: 4
        attack:
          class_path: PGD
          init_args: {eps: 0.3, step_size: 0.01, steps: 40}
    - class_path: TemplateCheckpoint
      init_args: {template: runs/mnist_trades/model.%.pt, every_n_train_steps: 200, keep_last: 1}
