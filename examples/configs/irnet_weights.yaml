# What changes with float activations: --config cifar10.yaml --config irnet.yaml --config irnet_weights.yaml.
# Not run to the end; the authors report 90.8. WRN-22-1 is their ResNet-20 with pre-activation and real 1x1 shortcuts.
model:
  net:
    class_path: WideResNet
    init_args: {depth: 22, width: 1}
trainer:
  callbacks:
    - class_path: BinarizeWeights
      init_args:
        quantizer:
          class_path: IRNetQuantizer
          init_args: {t_min: 0.1}
        exclude: ["*.conv_shortcut"]
    - class_path: ModelCheckpoint
      init_args: {monitor: val_top1, mode: max, filename: best}
