# ReActNet's second stage: binary weights too, and no decay. Pass the teacher as in reactnet_1.yaml, and that
# stage's last checkpoint as --weights.
data:
  init_args: {batch_size: 512}
model:
  net:
    class_path: BinaryResNet
    init_args: {depth: 20, activation: rprelu}
  optimizer:
    class_path: Adam
    init_args: {lr: 0.0025}
  lr_scheduler:
    class_path: TriangleSchedule
    init_args: {peak: 0.0}
  objective:
    class_path: Distillation
    init_args: {teacher: PreActResNet, weights: teacher.pt}
trainer:
  max_epochs: 128
  callbacks:
    - class_path: BinarizeWeights
      init_args:
        quantizer:
          class_path: XNORQuantizer
          init_args: {mean_center: false, clamp: false, gradient: ste}
    - class_path: TemplateCheckpoint
      init_args: {template: runs/reactnet_2/model.%.pt, keep_last: 1}
