"""What becomes of each field of vLLM's config classes. This module does not import vLLM.

A field that is not listed counts as refused, and a test fails until it is listed.
"""

from typing import NamedTuple


class Fields(NamedTuple):
    """Each member is a list of names, separated by white space."""

    nested: str = ""  # configs with an entry of their own below
    honoured: str = ""  # the plugin acts on them; `refusals.py` refuses the values that it cannot
    engine: str = ""  # vLLM acts on them outside the model, or they concern only other models or refused features
    replaced: str = ""  # they tune a part of vLLM that we replace, and change no result; the log says so
    refused: str = ""  # unless they keep their defaults


FIELDS = {
    "VllmConfig": Fields(
        nested="""model_config cache_config parallel_config load_config attention_config kernel_config
            speculative_config compilation_config""",
        honoured="additional_config optimization_level kv_transfer_config weight_transfer_config aux_output_config",
        engine="""scheduler_config device_config mamba_config watermark_config structured_outputs_config
            observability_config logging_config profiler_config kv_events_config ec_events_config ec_manager_config
            reasoning_config instance_id performance_mode watchdog_config shutdown_timeout""",
        refused="""offload_config engram_config lora_config diffusion_config quant_config
            ec_transfer_config model_share_config""",
    ),
    "ModelConfig": Fields(
        honoured="""model runner convert dtype revision max_model_len quantization enforce_eager config_format
            hf_overrides enable_sleep_mode enable_cumem_allocator model_impl""",
        engine="""tokenizer tokenizer_mode trust_remote_code seed allowed_local_media_path allowed_media_domains
            code_revision tokenizer_revision spec_target_max_model_len allow_deprecated_quantization
            return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay disable_sliding_window
            skip_tokenizer_init served_model_name hf_token generation_config override_generation_config
            masked_token_ids sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph
            enable_nccl_comm_suspend checkpoint_prepare_on_startup logits_processors io_processor_plugin
            renderer_num_workers pooler_config multimodal_config""",
        refused="model_weights hf_config_path quantization_config enable_prompt_embeds model_class_overrides",
    ),
    "CacheConfig": Fields(
        honoured="block_size cache_dtype",
        engine="""gpu_memory_utilization is_attention_free num_gpu_blocks_override enable_prefix_caching
            prefix_caching_hash_algo prefix_cache_retention_interval mamba_page_size_padded skip_page_size_padded
            mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype enable_mamba_shared_prefix_checkpoint
            replayssm_buffer_len use_replayssm swa_bounded_replay kv_cache_memory_bytes enable_extensible_kv_cache
            kv_offloading_size kv_offloading_backend prefix_match_unit sliding_window""",
        refused="kv_cache_dtype_skip_layers kv_sharing_fast_prefill",
    ),
    "ParallelConfig": Fields(
        honoured="""pipeline_parallel_size tensor_parallel_size data_parallel_size enable_expert_parallel
            enable_ep_weight_filter disable_custom_all_reduce""",
        engine="""data_parallel_size_local data_parallel_rank data_parallel_rank_local data_parallel_master_ip
            data_parallel_rpc_port data_parallel_coordinator_startup_timeout_seconds dp_sync_interval
            data_parallel_master_port data_parallel_backend data_parallel_external_lb data_parallel_hybrid_lb
            is_moe_model enable_batch_sharded_sampling eplb_config _all2all_backend_auto_one_sided mori_ep_v2
            max_parallel_loading_workers enable_shm_tensor_arena elastic_ep_max_dp_size dbo_decode_token_threshold
            dbo_prefill_token_threshold dbo_schedule disable_nccl_for_dp_synchronization ray_workers_use_nsight
            ray_runtime_env placement_group distributed_executor_backend worker_cls worker_extension_cls master_addr
            master_port node_rank nnodes numa_bind _numa_bind_auto numa_bind_nodes numa_bind_cpus
            assigned_physical_gpu_ids distributed_timeout_seconds cpu_distributed_timeout_seconds rank
            _data_parallel_master_port_list _coord_store_port dcp_kv_cache_interleave_size dcp_comm_backend
            dcp_q_replicate cp_kv_cache_interleave_size _allow_auto_resolve_cp_interleave_size _api_process_count
            _api_process_rank fault_tolerance_config""",
        replaced="all2all_backend all2all_timeout_seconds expert_placement_strategy",
        refused="""prefill_context_parallel_size decode_context_parallel_size enable_hc_sp enable_eplb
            enable_elastic_ep enable_dbo ubatch_size enable_fault_tolerance""",
    ),
    "LoadConfig": Fields(
        honoured="""load_format download_dir safetensors_load_strategy model_loader_extra_config
            release_weight_page_cache""",
        engine="pt_load_map_location use_tqdm_on_load",
        refused="""safetensors_prefetch_num_threads safetensors_prefetch_block_size device ignore_patterns
            shuffle_safetensors_files""",
    ),
    "AttentionConfig": Fields(
        honoured="indexer_kv_dtype indexer_logits_dtype",
        engine="minimax_m3_msa_decode_backend minimax_m3_indexer_cp indexer_sparse_logits",
        replaced="""flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv
            tq_max_kv_splits_for_cuda_graph indexer_decode_cp sparse_mla_shard_q sparse_mla_shard_q_mode
            sparse_mla_shard_q_min_tokens sparse_mla_prefill_workspace_factor flex_attn_block_m flex_attn_block_n
            flex_attn_q_block_size flex_attn_kv_block_size""",
        refused="""backend backend_per_kind flash_attn_version use_trtllm_attention disable_flashinfer_q_quantization
            mla_prefill_backend use_prefill_query_quantization flashinfer_paged_backend trtllm_ragged_backend
            hisparse_config use_non_causal sparse_mla_force_mqa""",
    ),
    "KernelConfig": Fields(
        engine="""enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune enable_rocm_segmented_attn_autotune
            enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup enable_jit_warmup step5_attention_backend""",
        replaced="deepep_v2_do_expand deepep_v2_do_cpu_sync rdna_hybrid_w4a16_prefill_dequant",
        refused="""ir_op_priority monokernel amd_kernels moe_backend sparse_indexer_topk_backend
            flashinfer_sparse_mla_kernel linear_backend linear_backend_per_quant b12x_moe_uncompressed_scales""",
    ),
    "CompilationConfig": Fields(
        honoured="""cudagraph_mode cudagraph_capture_sizes max_cudagraph_capture_size
            prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens
            decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests
            max_decode_cudagraph_capture_tokens""",
        engine="""cudagraph_num_of_warmups use_breakable_cudagraph cudagraph_copy_inputs cudagraph_specialize_lora
            compile_mm_encoder cudagraph_mm_encoder encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget
            encoder_cudagraph_max_vision_items_per_batch encoder_cudagraph_max_frames_per_batch
            cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold
            fast_moe_cold_start""",
        replaced="""mode debug_dump_path cache_dir compile_cache_save_format backend custom_ops ir_enable_torch_wrap
            splitting_ops compile_sizes compile_ranges_endpoints inductor_compile_config use_inductor_graph_partition
            pass_config dynamic_shapes_config""",
        refused="inductor_passes",
    ),
    # An MTP drafter is a layer of the main model, so it has that model's checkpoint, ranks, cache type and head.
    "SpeculativeConfig": Fields(
        honoured="""method model num_speculative_tokens draft_tensor_parallel_size index_share_for_mtp_iteration
            quantization revision draft_decode_context_parallel_size draft_model_config""",
        engine="""enforce_eager draft_enable_eplb tensor_parallel_size max_model_len code_revision prompt_lookup_max
            prompt_lookup_min target_model_config target_parallel_config draft_parallel_config
            num_speculative_tokens_per_batch_size suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
            suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor suffix_decoding_min_token_prob
            rejection_sample_method synthetic_acceptance_rates synthetic_acceptance_length draft_sample_method
            draft_temperature_scale dspark_draft_topk xpress_topc fly_window_size fly_entropy_threshold
            fly_entropy_top_k prefill_skip_draft_verification parallel_drafting""",
        refused="""subfolder moe_backend attention_backend kv_cache_dtype draft_lm_head_quantization
            use_local_argmax_reduction draft_load_config enable_adaptive_verification prefill_context_kv_only
            speculator_options""",
    ),
}

# An EAGLE-3 drafter is vLLM's own model, so vLLM acts on these too.
EAGLE3_FIELDS = tuple(
    f"speculative_config.{name}" for name in ("attention_backend", "kv_cache_dtype", "draft_load_config")
)

# What users call the features behind some refused fields.
FEATURES = {
    "lora_config": """LoRA adapters chosen by request (to merge one, give it as "adapter" in --additional-config)""",
    "offload_config": "weight offloading",
    "model_share_config": "loading from another engine",
    "model_config.model_weights": "loading from object storage",
    "model_config.enable_prompt_embeds": "prompt embeddings",
    "parallel_config.prefill_context_parallel_size": "context parallelism in prefill",
    "parallel_config.decode_context_parallel_size": "context parallelism in decode",
    "parallel_config.enable_eplb": "expert load balancing",
    "parallel_config.enable_elastic_ep": "elastic expert parallelism",
    "parallel_config.enable_dbo": "microbatching",
    "parallel_config.enable_fault_tolerance": "fault tolerance",
}

# vLLM's variables that change what its models compute, and those that only choose among its kernels.
REFUSED_VARIABLES = (
    "VLLM_MLA_DISABLE",
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG",
)
REPLACED_VARIABLES = (
    "VLLM_USE_DEEP_GEMM",
    "VLLM_MOE_USE_DEEP_GEMM",
    "VLLM_DISABLED_KERNELS",
    "VLLM_FP8_MOE_REQUANT",
    "VLLM_ROCM_USE_AITER",
)
