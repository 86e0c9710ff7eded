# ReActNet's first stage (Liu et al., 2020), for cifar10.yaml: binary activations and real weights.
# Name the teacher's checkpoint with --model.objective.weights. The paper trains on ImageNet, with another network.
data:
  init_args: {batch_size: 512}
model:
  net:
    class_path: BinaryResNet
    init_args: {depth: 20, activation: rprelu}
  optimizer:
    class_path: Adam
    init_args: {lr: 0.0025}
  binary_group: {weight_decay: 0.00001}  # on the convolutions that will be binary
  lr_scheduler:
    class_path: TriangleSchedule
    init_args: {peak: 0.0}
  objective:
    class_path: Distillation
    init_args: {teacher: PreActResNet, weights: teacher.pt}
trainer:
  max_epochs: 128
  callbacks:
    - class_path: TemplateCheckpoint
      init_args: {template: runs/reactnet_1/model.%.pt, keep_last: 1}
