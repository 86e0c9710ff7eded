# What changes for SVHN: --config svhn.yaml --config pgd.yaml --config pgd_svhn.yaml.
model:
  optimizer:
    init_args: {lr: 0.01}
  attack:
    init_args: {step_size: 1/255}
  attack_warmup_epochs: 5  # training on SVHN stalls at the full budget
