# Long prompts, short responses and a large vocabulary, on two ranks.
autotune:
  device: cpu
  device_memory_gib: 0.12

megatron_training:
  bf16: false
  use_distributed_optimizer: true
  global_batch_size: 4
  seq_length: 128

  num_layers: 4
  hidden_size: 192
  ffn_hidden_size: 512
  num_attention_heads: 4
  group_query_attention: true
  num_query_groups: 2
  padded_vocab_size: 8192
  max_position_embeddings: 160
  swiglu: true
  untie_embeddings_and_output_weights: true

actor_config:
  lr: 1e-6
  micro_batch_size: 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 2

rl_config:
  mini_batch_size: 4
  n_samples_per_prompt: 4
  max_prompt_length: 128
  actor_resource:
    num_npus: 2

generate_config:
  infer_tensor_parallel_size: 2
  max_num_seqs: 16
  max_model_len: 160
  max_num_batched_tokens: 256
  gpu_memory_utilization: 0.5
  sampling_config:
    max_tokens: 32
