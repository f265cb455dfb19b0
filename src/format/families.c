#include "format/families.h"

enum {
    DENSE = HR_HAS_DENSE_FFN,
    EXPERTS = HR_HAS_EXPERTS,
    SHARED = HR_HAS_SHARED_EXPERT,
    DELTA = HR_HAS_DELTA,
    QK_NORM = HR_HAS_QK_NORM,
    QWEN35 = DELTA | QK_NORM | HR_HAS_OFFSET_NORMS,
    STREAMS = HR_HAS_STREAMS,
    GRANITE = HR_HAS_MULTIPLIERS | HR_HAS_ADJACENT_GGUF,
};

// clang-format off
const hr_family hr_families[] = {
    {"qwen35",     "qwen3_5",     DENSE | QWEN35,                         32768, 256, 0.25F},
    {"qwen35moe",  "qwen3_5_moe", EXPERTS | SHARED | QWEN35,              32768, 256, 0.25F},
    {"qwen4exp",   "qwen4_exp",   EXPERTS | SHARED | QWEN35 | STREAMS,    32768, 256, 1},
    {"qwen3",      "qwen3",       DENSE | QK_NORM,                        32768, 128, 1},
    {"qwen3moe",   "qwen3_moe",   EXPERTS | QK_NORM | HR_HAS_TOPK_SWITCH, 32768,   0, 1},
    {"llama",      "llama",       DENSE | HR_HAS_ADJACENT_GGUF,            2048,   0, 1},
    {"granite",    "granite",     DENSE | GRANITE,                         2048,   0, 1},
    {"granitemoe", "granitemoe",  EXPERTS | GRANITE,                       2048,   0, 1},
    {0},
};

#define BOTH(name, folder, needs, role)   {name, name, folder, needs, HR_ROLE_##role}
#define GGUF(name, gguf, needs, role)     {name, gguf, NULL, needs, HR_ROLE_##role}
#define FOLDER(name, folder, needs, role) {name, NULL, folder, needs, HR_ROLE_##role}

/* Experts that are listed singly come first: there may be 100,000 of them to look up. */
const hr_naming hr_namings[] = {
    FOLDER("ffn_gate_exps",    "mlp.experts.#.gate_proj",               EXPERTS, ONE_EXPERT),
    FOLDER("ffn_up_exps",      "mlp.experts.#.up_proj",                 EXPERTS, ONE_EXPERT),
    FOLDER("ffn_down_exps",    "mlp.experts.#.down_proj",               EXPERTS, ONE_EXPERT),
    BOTH("ffn_gate_exps",      "mlp.switch_mlp.gate_proj",              EXPERTS, STACK),
    BOTH("ffn_up_exps",        "mlp.switch_mlp.up_proj",                EXPERTS, STACK),
    BOTH("ffn_down_exps",      "mlp.switch_mlp.down_proj",              EXPERTS, STACK),
    GGUF("ffn_gate_exps",      "ffn_gate_up_exps",                      EXPERTS, FIRST_HALF),
    GGUF("ffn_up_exps",        "ffn_gate_up_exps",                      EXPERTS, SECOND_HALF),
    FOLDER("ffn_gate_exps",    "mlp.experts.gate_up_proj",              EXPERTS, FIRST_HALF),
    FOLDER("ffn_up_exps",      "mlp.experts.gate_up_proj",              EXPERTS, SECOND_HALF),
    FOLDER("ffn_down_exps",    "mlp.experts.down_proj",                 EXPERTS, STACK),
    BOTH("ffn_gate_inp",       "mlp.gate",                              EXPERTS, PLAIN),

    /* Granite: as published, as mlx-lm saves it, and as transformers holds it */
    FOLDER("ffn_gate_exps",    "block_sparse_moe.input_linear",         EXPERTS, FIRST_HALF),
    FOLDER("ffn_up_exps",      "block_sparse_moe.input_linear",         EXPERTS, SECOND_HALF),
    FOLDER("ffn_down_exps",    "block_sparse_moe.output_linear",        EXPERTS, STACK),
    FOLDER("ffn_gate_inp",     "block_sparse_moe.router.layer",         EXPERTS, PLAIN),
    FOLDER("ffn_gate_exps",    "block_sparse_moe.switch_mlp.gate_proj", EXPERTS, STACK),
    FOLDER("ffn_up_exps",      "block_sparse_moe.switch_mlp.up_proj",   EXPERTS, STACK),
    FOLDER("ffn_down_exps",    "block_sparse_moe.switch_mlp.down_proj", EXPERTS, STACK),
    FOLDER("ffn_gate_exps",    "block_sparse_moe.experts.gate_up_proj", EXPERTS, FIRST_HALF),
    FOLDER("ffn_up_exps",      "block_sparse_moe.experts.gate_up_proj", EXPERTS, SECOND_HALF),
    FOLDER("ffn_down_exps",    "block_sparse_moe.experts.down_proj",    EXPERTS, STACK),
    FOLDER("ffn_gate_inp",     "block_sparse_moe.router",               EXPERTS, PLAIN),

    BOTH("ffn_gate_inp_shexp", "mlp.shared_expert_gate",                SHARED,  PLAIN),
    BOTH("ffn_gate_shexp",     "mlp.shared_expert.gate_proj",           SHARED,  PLAIN),
    BOTH("ffn_up_shexp",       "mlp.shared_expert.up_proj",             SHARED,  PLAIN),
    BOTH("ffn_down_shexp",     "mlp.shared_expert.down_proj",           SHARED,  PLAIN),
    BOTH("ffn_gate",           "mlp.gate_proj",                         DENSE,   PLAIN),
    BOTH("ffn_up",             "mlp.up_proj",                           DENSE,   PLAIN),
    BOTH("ffn_down",           "mlp.down_proj",                         DENSE,   PLAIN),
    GGUF("ffn_norm",           "post_attention_norm",                   QWEN35,  NORM),
    BOTH("ffn_norm",           "post_attention_layernorm",              0,       NORM),

    BOTH("attn_norm",          "input_layernorm",                       0,       NORM),
    BOTH("attn_q",             "self_attn.q_proj",                      0,       PLAIN),
    BOTH("attn_k",             "self_attn.k_proj",                      0,       PLAIN),
    BOTH("attn_v",             "self_attn.v_proj",                      0,       PLAIN),
    BOTH("attn_output",        "self_attn.o_proj",                      0,       PLAIN),
    BOTH("attn_q_norm",        "self_attn.q_norm",                      QK_NORM, NORM),
    BOTH("attn_k_norm",        "self_attn.k_norm",                      QK_NORM, NORM),

    BOTH("attn_qkv",           "linear_attn.in_proj_qkv",               DELTA,   PLAIN),
    BOTH("attn_gate",          "linear_attn.in_proj_z",                 DELTA,   PLAIN),
    BOTH("ssm_alpha",          "linear_attn.in_proj_a",                 DELTA,   PLAIN),
    BOTH("ssm_beta",           "linear_attn.in_proj_b",                 DELTA,   PLAIN),
    BOTH("ssm_conv1d",         "linear_attn.conv1d",                    DELTA,   PLAIN),
    BOTH("ssm_a",              "linear_attn.A_log",                     DELTA,   LOG_DECAY),
    BOTH("ssm_dt.bias",        "linear_attn.dt_bias",                   DELTA,   PLAIN),
    BOTH("ssm_norm",           "linear_attn.norm",                      DELTA,   PLAIN),
    BOTH("ssm_out",            "linear_attn.out_proj",                  DELTA,   PLAIN),

    BOTH("hc_attn_norm",       "attn_hyper_connection.hc_norm",                 STREAMS, NORM),
    BOTH("hc_attn_up",         "attn_hyper_connection.input_mix_weight_up",     STREAMS, PLAIN),
    BOTH("hc_attn_down",       "attn_hyper_connection.input_mix_weight_down",   STREAMS, TOP),
    BOTH("hc_attn_inject",     "attn_hyper_connection.block_inject_weight",     STREAMS, PLAIN),
    FOLDER("hc_attn_inject",   "attn_hyper_connection.input_mix_weight_down",   STREAMS, BOTTOM),
    BOTH("hc_ffn_norm",        "mlp_hyper_connection.hc_norm",                  STREAMS, NORM),
    BOTH("hc_ffn_up",          "mlp_hyper_connection.input_mix_weight_up",      STREAMS, PLAIN),
    BOTH("hc_ffn_down",        "mlp_hyper_connection.input_mix_weight_down",    STREAMS, TOP),
    BOTH("hc_ffn_inject",      "mlp_hyper_connection.block_inject_weight",      STREAMS, PLAIN),
    FOLDER("hc_ffn_inject",    "mlp_hyper_connection.input_mix_weight_down",    STREAMS, BOTTOM),
    BOTH("output_hc_norm",     "hyper_connection_mixer.hc_norm",                STREAMS, NORM),
    BOTH("output_hc_up",       "hyper_connection_mixer.input_mix_weight_up",    STREAMS, PLAIN),
    BOTH("output_hc_down",     "hyper_connection_mixer.input_mix_weight_down",  STREAMS, PLAIN),
    GGUF("indexer.q_proj",     "indexer.q_proj",                                STREAMS, PLAIN),
    GGUF("indexer.k_proj",     "indexer.k_proj",                                STREAMS, PLAIN),
    FOLDER("indexer.q_proj",   "self_attn.indexer.index_qk_proj",               STREAMS, TOP),
    FOLDER("indexer.k_proj",   "self_attn.indexer.index_qk_proj",               STREAMS, BOTTOM),
    BOTH("indexer.q_norm",     "self_attn.indexer.q_layernorm",                 STREAMS, NORM),
    BOTH("indexer.k_norm",     "self_attn.indexer.k_layernorm",                 STREAMS, NORM),
    BOTH("ple_key",            "ple.key_proj",                                  STREAMS, PLAIN),
    BOTH("ple_value",          "ple.value_proj",                                STREAMS, PLAIN),
    BOTH("ple_norm_key",       "ple.norm_key",                                  STREAMS, NORM),
    BOTH("ple_norm_query",     "ple.norm_query",                                STREAMS, NORM),
    BOTH("ple_norm_conv",      "ple.norm_conv",                                 STREAMS, NORM),
    BOTH("ple_conv1d",         "ple.conv1d",                                    STREAMS, PLAIN),

    BOTH("nextn.eh_proj",      "fc",                                    DELTA,   PLAIN),
    BOTH("nextn.enorm",        "pre_fc_norm_embedding",                 DELTA,   NORM),
    BOTH("nextn.hnorm",        "pre_fc_norm_hidden",                    DELTA,   NORM),
    BOTH("nextn.shared_head_norm", "norm",                              DELTA,   NORM),

    BOTH("token_embd",         "embed_tokens",                          0,       PLAIN),
    BOTH("output_norm",        "norm",                                  0,       NORM),
    BOTH("output",             "lm_head",                               0,       HEAD),
    FOLDER("output",           "language_model.lm_head",                0,       HEAD),
    {0},
};
// clang-format on
