#!/bin/bash
# A job that survives preemption and time limits. Its arguments go to `lightning-utils fit`.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=SIGUSR1@120
#SBATCH --open-mode=append

# A requeued job keeps its number. To go on with an earlier job, set RUN to its folder.
RUN=${RUN:-runs/$SLURM_JOB_ID}

srun lightning-utils fit "$@" --ckpt_path last \
  --trainer.default_root_dir "$RUN" \
  --trainer.logger CSVLogger --trainer.logger.save_dir "$RUN" --trainer.logger.version 0 \
  --trainer.callbacks+=TemplateCheckpoint \
  --trainer.callbacks.template "$RUN/model.%.pt" \
  --trainer.callbacks.train_time_interval 00:10:00 \
  --trainer.callbacks.keep_last 2 \
  --trainer.callbacks.save_on_exception true
