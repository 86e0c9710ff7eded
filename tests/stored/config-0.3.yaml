# lightning.pytorch==2.6.6
seed_everything: 42
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: lightning_utils.BinarizeWeights
    init_args:
      layers: null
      exclude: []
      binary_first: false
      binary_last: false
      scale: true
      mean_center: true
      clamp: true
      gradient: normalized
      keep_real: false
      quantizer:
        class_path: lightning_utils.binary.LearnedScaleQuantizer
      start: 0.0
  - class_path: lightning_utils.TemplateCheckpoint
    init_args:
      template: m.%.pt
      unit: step
      keep_last: null
      overwrite: false
      monitor: null
      mode: min
      save_top_k: -1
      save_last: null
      save_weights_only: false
      save_on_exception: false
      every_n_train_steps: 2
      train_time_interval: null
      every_n_epochs: null
      save_on_train_epoch_end: null
      verbose: false
  fast_dev_run: false
  max_epochs: 1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_utils.ImageClassifier
  init_args:
    net:
      class_path: lightning_utils.models.ConvNet
      init_args:
        width: 1
    optimizer:
      class_path: torch.optim.SGD
      init_args:
        lr: 0.01
        momentum: 0.0
        dampening: 0.0
        weight_decay: 0.0
        nesterov: false
        maximize: false
        foreach: null
        differentiable: false
        fused: null
    lr_scheduler:
      class_path: lightning_utils.schedules.CosineSchedule
      init_args:
        warmup: 0.1
    lr_interval: null
    label_smoothing: 0.0
    attack: null
    attack_warmup_epochs: 0.0
    binary_group: null
    objective: null
data:
  class_path: lightning_utils.DigitsDataModule
  init_args:
    data_dir: data
    batch_size: 6
    val_split: null
    test_split: 0.2
    fold: null
    train_indices: null
    val_indices: null
    test_indices: null
    classes:
    - 3
    - 5
    - 8
    train_size: 24
    val_size: null
    test_size: null
    stratified: true
    seed: 42
    augment:
    - class_path: lightning_utils.data.Cutout
      init_args:
        size: 2
    eval_crops: 1
    return_index: false
    normalize: false
    shuffle: true
    drop_last: false
    train_transforms: null
    val_transforms: null
    test_transforms: null
    num_workers: 0
    download: true
    cache_dir: null
    device: auto
weights: null
ckpt_path: null
weights_only: null
