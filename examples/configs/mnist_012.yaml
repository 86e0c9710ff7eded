# A balanced subset of the digits 0, 1 and 2, for experiments that take seconds.
data:
  class_path: MNISTDataModule
  init_args: {classes: [0, 1, 2], train_size: 500, val_size: 100, test_size: 100, batch_size: 50}
model:
  net: ConvNet
trainer:
  max_epochs: 10
  log_every_n_steps: 10
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_loss, filename: best}
