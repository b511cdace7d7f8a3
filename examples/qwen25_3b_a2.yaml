# GRPO of Qwen2.5-3B on 16 A2 NPUs, in MindSpeed-RL's format.
#
# Anywhere:
#   autotune plan examples/qwen25_3b_a2.yaml --cluster examples/a2_two_racks.yaml
# On the cluster, from MindSpeed-RL's root, to time the plan below against the tuned one:
#   autotune run /path/to/examples/qwen25_3b_a2.yaml
# First set the three paths that are marked "yours".

auto_parallel: true

model:
  qwen25_3b:
    num_layers: 36
    hidden_size: 2048
    ffn_hidden_size: 11008
    num_attention_heads: 16
    group_query_attention: true
    num_query_groups: 2
    padded_vocab_size: 151936
    make_vocab_size_divisible_by: 1
    max_position_embeddings: 32768
    untie_embeddings_and_output_weights: false
    add_qkv_bias: true
    disable_bias_linear: true
    swiglu: true
    normalization: RMSNorm
    norm_epsilon: 1.0e-6
    position_embedding_type: rope
    rotary_base: 1000000

megatron_training:
  model: qwen25_3b
  stage: ray_grpo
  use_mcore_models: true

  tokenizer_type: PretrainedFromHF
  tokenizer_name_or_path: ./Qwen2.5-3B  # yours: the Hugging Face folder
  data_path: ./data/math                # yours: the prefix of the preprocessed prompts
  dataset_additional_keys: [labels]
  split: 100,0,0

  global_batch_size: 64
  seq_length: 1024
  train_iters: 300
  save_interval: 50
  attention_dropout: 0.0
  hidden_dropout: 0.0

  sequence_parallel: true
  use_distributed_optimizer: true
  use_flash_attn: true
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true
  attention_softmax_in_fp32: true
  no_masked_softmax_fusion: true
  no_gradient_accumulation_fusion: true

actor_config:
  load: ./Qwen2.5-3B-tp2pp2  # yours: the weights, converted for the sizes below
  save: ./runs/qwen25_3b
  finetune: true
  no_load_optim: true
  no_load_rng: true

  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  micro_batch_size: 2

  lr: 1.0e-6
  lr_decay_style: constant

rl_config:
  actor_resource: {num_npus: 16}
  n_samples_per_prompt: 8
  mini_batch_size: 64
  max_prompt_length: 1024
  init_kl_coef: 0.001
  verifier_function: [math_17k_acc]

generate_config:
  infer_tensor_parallel_size: 2
  gpu_memory_utilization: 0.5
  max_num_seqs: 64
  max_num_batched_tokens: 4096
  max_model_len: 3072
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 2048
    temperature: 1.0
    top_k: -1
    top_p: 1.0
