# What changes for VGG-small: --config cifar10.yaml --config irnet.yaml --config irnet_vgg.yaml.
# Not run to the end; the authors report 90.4. XNORNet is close to their network, but is not the same, and its
# activations keep the default `t_min`.
model:
  net:
    class_path: XNORNet
    init_args: {gradient: irnet}
  optimizer:
    init_args: {lr: 0.007}
trainer:
  max_epochs: 300
  callbacks:
    - class_path: BinarizeWeights
      init_args:
        quantizer:
          class_path: IRNetQuantizer
          init_args: {t_min: 0.1}
    - class_path: ModelCheckpoint
      init_args: {monitor: val_top1, mode: max, filename: best}
