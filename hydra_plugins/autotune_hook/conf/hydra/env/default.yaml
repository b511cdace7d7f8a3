# @package hydra
# Takes the place of Hydra's own hydra/env/default, which is empty.
callbacks:
  autotune:
    _target_: hydra_plugins.autotune_hook.StartUp
