# A deeper dense model on three ranks.
autotune:
  device: cpu
  device_memory_gib: 0.032

megatron_training:
  bf16: false
  use_distributed_optimizer: true
  global_batch_size: 6
  seq_length: 32

  num_layers: 6
  hidden_size: 192
  ffn_hidden_size: 576
  num_attention_heads: 6
  group_query_attention: true
  num_query_groups: 3
  padded_vocab_size: 1536
  max_position_embeddings: 64
  swiglu: true
  untie_embeddings_and_output_weights: true

actor_config:
  lr: 1e-6
  micro_batch_size: 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 3

rl_config:
  mini_batch_size: 6
  n_samples_per_prompt: 4
  max_prompt_length: 32
  actor_resource:
    num_npus: 3

generate_config:
  infer_tensor_parallel_size: 3
  max_num_seqs: 16
  max_model_len: 64
  max_num_batched_tokens: 256
  gpu_memory_utilization: 0.5
  sampling_config:
    max_tokens: 32
