# Each key and its default is declared in src/adaptnet/config/, and `--cfg job` prints them.
# The groups below override some defaults, and each dataset adds its own keys.
defaults:
  - adaptnet_defaults
  - _self_
  - data: curve
  - model: shallow
  - optimizer: adamw
  - trainer: default
  - experiment: null
  - override hydra/launcher: packed
  - override hydra/sweeper: grid
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

dry_run: false  # list the jobs, their packs and their memory, and train nothing

hydra:
  # The microseconds distinguish two commands that start in the same second.
  run:
    dir: outputs/${oc.env:ADAPTNET_LAUNCH,${now:%Y-%m-%d}/${now:%H-%M-%S-%f}}
  sweep:
    dir: multirun/${oc.env:ADAPTNET_LAUNCH,${now:%Y-%m-%d}/${now:%H-%M-%S-%f}}
  # adaptnet writes .hydra/ itself, after checking that the directory holds no other run.
  output_subdir: null
  help:
    app_name: adaptnet train
    header: |
      Train one network, or with -m a whole sweep.

        adaptnet train model=mlp data=table data.path=cars.csv data.target=Price
        adaptnet train -m model.width=16,64 optimizer.lr=1e-3,1e-2 'seed=range(16)'
