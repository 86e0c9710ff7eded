# On top of another recipe: the same command starts the job and restarts it. Give each run its own template.
ckpt_path: last
trainer:
  callbacks+:
    - class_path: TemplateCheckpoint
      init_args: {template: runs/job/model.%.pt, every_n_train_steps: 1000, keep_last: 2}
