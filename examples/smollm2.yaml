# Real weights on two CPU ranks. The first run downloads 270 MB from Hugging Face.
autotune:
  device: cpu
  weights: HuggingFaceTB/SmolLM2-135M-Instruct
  max_trials: 3
  steps: 1

megatron_training:
  bf16: false
  use_distributed_optimizer: true
  global_batch_size: 2
  seq_length: 16

actor_config:
  lr: 1e-6
  micro_batch_size: 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1

rl_config:
  mini_batch_size: 2
  n_samples_per_prompt: 4
  max_prompt_length: 16
  actor_resource:
    num_npus: 2

generate_config:
  infer_tensor_parallel_size: 1
  max_num_seqs: 2
  max_model_len: 32
  max_num_batched_tokens: 256
  gpu_memory_utilization: 0.5
  sampling_config:
    max_tokens: 16
