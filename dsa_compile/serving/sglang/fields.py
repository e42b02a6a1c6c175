"""What becomes of each field of SGLang's `ServerArgs`. This module does not import SGLang.

A field that nothing here accepts is refused, unless it keeps its default.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The plugin acts on these, and refuses the values that it cannot honour.
HONOURED = _names("""
    model_path revision download_dir load_format model_loader_extra_config json_model_override_args model_impl
    context_length dtype kv_cache_dtype page_size device tp_size ep_size moe_a2a_backend
    cuda_graph_config cuda_graph_backend_decode cuda_graph_backend_prefill
    speculative_algorithm speculative_eagle_topk speculative_num_steps speculative_num_draft_tokens
    enable_memory_saver
""")

# SGLang acts on these outside the model.
ENGINE = _names("""
    trust_remote_code engine_info_bootstrap_port sampling_backend grammar_backend
    enable_custom_logit_processor sampling_mask_max_tokens enable_prefill_weight_versions
    enable_watermark watermark_algorithm watermark_config watermark_key watermark_key_b watermark_keys
    watermark_context_window watermark_mixing_probability watermark_max_probability watermark_default_enabled
    watermark_enforce_all watermark_ngram_len watermark_num_candidates watermark_context_history_size
    watermark_skip_first_ngram_calls
    disable_radix_cache radix_eviction_policy radix_eviction_policy_config enable_session_radix_cache
    disable_cuda_graph disable_decode_cuda_graph disable_prefill_cuda_graph disable_cuda_graph_padding
    cuda_graph_max_bs_decode cuda_graph_bs_decode enable_profile_cuda_graph enable_cudagraph_gc
    cuda_graph_max_bs_prefill cuda_graph_max_seq_len_prefill cuda_graph_bs_prefill
    speculative_accept_threshold_single speculative_accept_threshold_acc speculative_use_rejection_sampling
    enable_weights_cpu_backup
    nccl_port dist_timeout dist_init_addr gated_launch_port nnodes node_rank dp_size load_balance_method
    enable_p2p_check enable_nccl_nvls disable_custom_all_reduce pre_warm_nccl
    language_model_only disable_multimodal
""")
ACCEPTED = HONOURED | ENGINE

# SGLang's own groups of fields that are all of that kind, but for those in `REFUSED`.
ACCEPTED_GROUPS = _names("device serving schedule observability")
REFUSED = _names("""
    use_ray checkpoint_prepare_on_startup prefill_only_disable_kv_cache enable_mfu_metrics forward_hooks
    kv_canary kv_canary_real_data kv_canary_sweep_interval msprobe_dump_config
    debug_tensor_dump_output_folder debug_tensor_dump_layers debug_tensor_dump_input_file
""")

# These tune a part of SGLang that we replace. The log says that they have no effect.
REPLACED = _names("""
    attention_backend decode_attention_backend prefill_attention_backend
    dsa_prefill_backend dsa_decode_backend dsa_paged_mqa_logits_backend dsa_topk_backend
    fp8_gemm_runner_backend fp4_gemm_runner_backend bf16_gemm_backend moe_runner_backend
    disable_flashinfer_autotune flashinfer_autotune_skip_ops flashinfer_mla_disable_ragged
    triton_attention_num_kv_splits triton_attention_split_tile_size
    disable_shared_experts_fusion enforce_disable_flashinfer_allreduce_fusion
    torch_compile_max_bs speculative_attention_mode speculative_dsa_topk_backend speculative_moe_runner_backend
    weight_loader_disable_mmap weight_loader_prefetch_checkpoints weight_loader_prefetch_num_threads
    weight_loader_drop_cache_after_load
""")
