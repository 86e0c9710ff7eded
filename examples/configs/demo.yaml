# A binary-weight network on scikit-learn's digits: no download, and done in seconds.
data: DigitsDataModule
model:
  net:
    class_path: ConvNet
    init_args: {width: 24}
  optimizer:
    class_path: Adam
    init_args: {lr: 0.003}
  lr_scheduler: CosineSchedule
  label_smoothing: 0.1
ckpt_path: last  # so that a second run goes on from the first
trainer:
  max_epochs: 10
  devices: 1
  default_root_dir: runs/demo
  logger:
    class_path: CSVLogger
    init_args: {save_dir: runs/demo}
  log_every_n_steps: 10
  enable_model_summary: false
  callbacks:
    - class_path: BinarizeWeights
    - class_path: TemplateCheckpoint
      init_args: {template: runs/demo/digits.%.pt, unit: epoch, keep_last: 3}
