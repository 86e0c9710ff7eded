# Binary weights, on top of another recipe: --config cifar10.yaml --config clean.yaml --config binary.yaml
trainer:
  callbacks+:
    - class_path: BinarizeWeights
    - class_path: WeightStatistics
      init_args: {every_n_steps: 500}
