# A small job under verl's key names, with the links between keys that verl has.
actor_rollout_ref:
  model: {path: model, use_remove_padding: true, lora: {rank: 0}}
  actor:
    strategy: megatron
    use_kl_loss: true
    loss_agg_mode: token-mean
    loss_scale_factor: null
    ppo_mini_batch_size: 16
    ppo_micro_batch_size: null
    ppo_micro_batch_size_per_gpu: 1
    use_dynamic_bsz: false
    ppo_max_token_len_per_gpu: 16384
    optim: {lr: 1.0e-6, lr_warmup_steps: -1, lr_decay_steps: null}
    megatron:
      tensor_model_parallel_size: 2
      pipeline_model_parallel_size: 2
      virtual_pipeline_model_parallel_size: null
      context_parallel_size: 1
      expert_model_parallel_size: 1
      expert_tensor_parallel_size: null
      sequence_parallel: true
      use_distributed_optimizer: true
      param_offload: true
      optimizer_offload: true
      override_transformer_config:
        attention_backend: flash
        recompute_granularity: null
        recompute_method: null
        recompute_num_layers: null
  ref:
    log_prob_micro_batch_size_per_gpu: 1
    log_prob_use_dynamic_bsz: ${..actor.use_dynamic_bsz}
    log_prob_max_token_len_per_gpu: ${..actor.ppo_max_token_len_per_gpu}
    megatron:
      tensor_model_parallel_size: ${...actor.megatron.tensor_model_parallel_size}
      pipeline_model_parallel_size: ${...actor.megatron.pipeline_model_parallel_size}
      virtual_pipeline_model_parallel_size: ${...actor.megatron.virtual_pipeline_model_parallel_size}
      context_parallel_size: ${...actor.megatron.context_parallel_size}
      expert_model_parallel_size: ${...actor.megatron.expert_model_parallel_size}
      expert_tensor_parallel_size: ${...actor.megatron.expert_tensor_parallel_size}
      sequence_parallel: true
      param_offload: ${...actor.megatron.param_offload}
      override_transformer_config: ${oc.select:actor_rollout_ref.actor.megatron.override_transformer_config,{}}
  rollout:
    name: vllm
    n: 4
    top_p: 1
    calculate_log_probs: false
    tensor_model_parallel_size: 2
    data_parallel_size: 1
    expert_parallel_size: 1
    pipeline_model_parallel_size: 1
    gpu_memory_utilization: 0.5
    max_num_seqs: 256
    max_num_batched_tokens: 8192
    max_model_len: null
    log_prob_micro_batch_size_per_gpu: 1
    log_prob_use_dynamic_bsz: ${..actor.use_dynamic_bsz}
    log_prob_max_token_len_per_gpu: ${..actor.ppo_max_token_len_per_gpu}
    engine_kwargs: {vllm: {}}
algorithm: {adv_estimator: grpo}
reward: {reward_model: {enable: false, rollout: {name: "???"}}}
data: {train_batch_size: 64, max_prompt_length: 1024, max_response_length: 1024, seed: null}
trainer:
  nnodes: 1
  n_gpus_per_node: 8
  logger: [console, wandb]
  total_epochs: 1
  total_training_steps: null
  save_freq: 10
  test_freq: 10
  val_before_train: true
  resume_mode: auto
  resume_from_path: null
  default_local_dir: checkpoints
ray_kwargs: {ray_init: {runtime_env: {py_executable: null}}}
