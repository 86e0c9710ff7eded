# What changes for VGG-small: --config cifar10.yaml --config recu.yaml --config recu_vgg.yaml.
# Not run to the end; the authors report 92.2. XNORNet is close to their network, but is not the same.
model:
  net:
    class_path: XNORNet
    init_args: {gradient: recu}
