# A mixture of experts on four ranks.
autotune:
  device: cpu
  device_memory_gib: 0.036

megatron_training:
  bf16: false
  use_distributed_optimizer: true
  global_batch_size: 8
  seq_length: 32

  num_layers: 2
  hidden_size: 256
  ffn_hidden_size: 512
  num_attention_heads: 8
  group_query_attention: true
  num_query_groups: 4
  padded_vocab_size: 1024
  max_position_embeddings: 64
  swiglu: true
  untie_embeddings_and_output_weights: true
  num_experts: 16
  moe_router_topk: 2
  moe_ffn_hidden_size: 128

actor_config:
  lr: 1e-6
  micro_batch_size: 1
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 2

rl_config:
  mini_batch_size: 8
  n_samples_per_prompt: 4
  max_prompt_length: 32
  actor_resource:
    num_npus: 4

generate_config:
  infer_tensor_parallel_size: 2
  max_num_seqs: 16
  max_model_len: 64
  max_num_batched_tokens: 256
  gpu_memory_utilization: 0.5
  sampling_config:
    max_tokens: 32
