# Bop (Helwegen et al., 2019), fully binary, for cifar10.yaml. Not run to the end; the authors report 91.3.
# XNORNet is close to their BinaryNet, but is not the same. The scheduler divides Adam's rate along with the adaptivity.
data:
  init_args: {batch_size: 50}
model:
  net: XNORNet
  optimizer:
    class_path: Bop
    init_args: {threshold: 1.0e-8, adaptivity: 0.0001, lr: 0.01}
  lr_scheduler:
    class_path: StepLR
    init_args: {step_size: 100, gamma: 0.1}
trainer:
  max_epochs: 500
  callbacks:
    - class_path: BinarizeWeights
    - class_path: ModelCheckpoint
      init_args: {monitor: val_top1, mode: max, filename: best}
