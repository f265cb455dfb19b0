/* headrace inspect: what a model is, how it would be held, and how fast it could go. */
#include "report.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

static hr_cli_size_text size(uint64_t bytes) {
    return hr_cli_size((double)bytes);
}

static void print_model(const hr_model_info *info) {
    bool billions = info->parameters >= 1000000000;
    printf("Model\n");
    printf("  architecture    %s, %.4g %s parameters\n", info->architecture,
           (double)info->parameters / (billions ? 1e9 : 1e6), billions ? "billion" : "million");
    printf("  files           %" PRIu32 " (%s), %s\n", info->files, info->format,
           size(info->file_bytes).text);
    printf("  layers          %" PRIu32 " (%" PRIu32 " with attention), width %" PRIu32 "\n",
           info->layers, info->attention_layers, info->width);
    printf("  attention       %" PRIu32 " heads of %" PRIu32 ", %" PRIu32 " for keys and values\n",
           info->heads, info->head_size, info->kv_heads);
    if (info->experts)
        printf("  experts         %" PRIu32 " of %" PRIu32 " a token, width %" PRIu32 "\n",
               info->experts_used, info->experts, info->ffn_width);
    else
        printf("  feed-forward    width %" PRIu32 "\n", info->ffn_width);
    printf("  vocabulary      %" PRIu32 "\n", info->vocabulary);
    printf("  trained context %" PRIu32 "\n", info->trained_context);
}

static void print_types(const hr_model *model) {
    printf("\nWeight types\n");
    const char *name;
    uint64_t bytes;
    for (size_t i = 0; (name = hr_model_weight_type(model, i, &bytes)); i++)
        printf("  %-15s %s\n", name, size(bytes).text);
}

static void print_experts(const hr_model_info *info, uint64_t bytes) {
    if (info->experts)
        printf("  expert cache    %s, for %.0f%% of the %s of experts\n", size(bytes).text,
               floor(100 * fmin(1, (double)bytes / (double)info->expert_bytes)),
               size(info->expert_bytes).text);
}

static void print_sessions(const hr_model_info *info) {
    printf("  session state   %s\n", size(info->state_bytes).text);
    printf("  keys and values %s a token (%s), for up to %" PRIu32 " tokens\n",
           size(info->kv_bytes_per_token).text, info->kv, info->context);
    printf("  prompt batch    %s for %" PRIu32 " tokens\n", size(info->batch_bytes).text,
           info->batch);
}

static void print_card(const hr_model_info *info) {
    printf("\nOn the %s\n", info->card);
    printf("  budget          %s (%s); these weights need --vram %.0fM\n",
           size(info->vram_budget).text, info->automatic_vram ? "what is available" : "--vram",
           ceil((double)info->least_vram / (1 << 20)));
    printf("  dense weights   %s\n", size(info->vram_dense_bytes).text);
    print_experts(info, info->vram_cache_bytes);
    printf("  driver          %s\n", size(info->vram_process_bytes).text);
    print_sessions(info);
}

static void print_plan(const hr_model_info *info) {
    printf("\nMemory plan: %s\n",
           info->resident ? "every weight fits" : "weights stream from disk");
    printf("  budget          %s (%s); the least that works is --mem %.0fM\n",
           size(info->budget).text, info->automatic_budget ? "what is available" : "--mem",
           ceil((double)info->least_budget / (1 << 20)));
    printf("  dense weights   %s\n", size(info->ram_dense_bytes).text);
    print_experts(info, info->cache_bytes);
    if (info->table_bytes)
        printf("  embeddings      %s, left on disk\n", size(info->table_bytes).text);
    if (info->tower_bytes)
        printf("  towers          %s, read when first needed\n", size(info->tower_bytes).text);
    printf("  process         %s\n", size(info->process_bytes).text);
    (info->card ? print_card : print_sessions)(info);
}

static void print_speed(const hr_model_info *info, const hr_speed *speed) {
    printf("\nDecode speed\n");
    printf("  device          %s (%s), threads: %" PRIu32 "\n", info->device, info->isa,
           info->threads);
    printf("  measured now    RAM %s/s, disk %s/s (%s)\n", hr_cli_size(speed->ram).text,
           hr_cli_size(speed->disk).text, info->reader);
    if (info->card)
        printf("                  VRAM %s/s, the bus %s/s\n", hr_cli_size(speed->vram).text,
               hr_cli_size(speed->bus).text);
    printf("  a token reads   %s", size(info->token_bytes).text);
    if (info->experts) printf(", of which experts are %s", size(info->token_expert_bytes).text);
    printf("\n  upper limit     %.1f tok/s, from the speed of %s\n", speed->limit,
           info->card ? "VRAM" : "RAM");
    printf("  expected        %.1f tok/s", speed->expected);
    if (speed->hit_rate < 1) printf(", if %.0f%% of experts hit", floor(100 * speed->hit_rate));
    putchar('\n');
}

static void describe_info(json_t *report, const hr_model_info *info) {
#define TEXT(field) hr_report_text(report, #field, info->field)
#define NUMBER(field) hr_report_count(report, #field, info->field)
    TEXT(architecture), TEXT(format), TEXT(device), TEXT(isa), TEXT(kv), TEXT(reader), TEXT(pack);
    NUMBER(layers), NUMBER(attention_layers), NUMBER(width), NUMBER(heads), NUMBER(kv_heads);
    NUMBER(head_size), NUMBER(vocabulary), NUMBER(ffn_width), NUMBER(experts), NUMBER(experts_used);
    NUMBER(trained_context), NUMBER(files), NUMBER(file_bytes), NUMBER(parameters);
    NUMBER(dense_bytes), NUMBER(expert_bytes), NUMBER(table_bytes), NUMBER(token_bytes);
    NUMBER(token_expert_bytes), NUMBER(kv_bytes_per_token), NUMBER(state_bytes);
    NUMBER(batch_bytes), NUMBER(process_bytes), NUMBER(cache_bytes);
    TEXT(card), TEXT(device_note), NUMBER(vram_process_bytes), NUMBER(vram_dense_bytes);
    NUMBER(ram_dense_bytes), NUMBER(vram_cache_bytes), NUMBER(tower_bytes);
    NUMBER(context), NUMBER(batch), NUMBER(threads);
#undef TEXT
#undef NUMBER
    hr_report_count(report, "budget_bytes", info->budget);
    hr_report_count(report, "least_budget_bytes", info->least_budget);
    hr_report_count(report, "vram_budget_bytes", info->vram_budget);
    hr_report_count(report, "least_vram_bytes", info->least_vram);
    hr_report_set(report, "automatic_budget", json_boolean(info->automatic_budget));
    hr_report_set(report, "resident", json_boolean(info->resident));
}

static bool print_json(const hr_engine *engine, const hr_speed *speed, hr_error *err) {
    json_t *report = hr_cli_need(json_object()), *types = hr_cli_need(json_object());
    describe_info(report, &engine->info);
    const char *name;
    uint64_t bytes;
    for (size_t i = 0; (name = hr_model_weight_type(engine->model, i, &bytes)); i++)
        hr_report_count(types, name, bytes);
    hr_report_set(report, "types", types);
    hr_report_real(report, "ram_bytes_s", speed->ram);
    hr_report_real(report, "vram_bytes_s", speed->vram);
    hr_report_real(report, "bus_bytes_s", speed->bus);
    hr_report_real(report, "disk_bytes_s", speed->disk);
    hr_report_real(report, "expected_hit_rate", speed->hit_rate);
    hr_report_real(report, "limit_tok_s", speed->limit);
    hr_report_real(report, "expected_tok_s", speed->expected);
    bool ok = hr_report_print_json(report, err);
    json_decref(report);
    return ok;
}

bool hr_cli_inspect(const hr_settings *settings, hr_error *err) {
    hr_engine engine;
    hr_speed speed = HR_INIT(hr_speed);
    bool ok = hr_engine_open(&engine, settings->model, settings, err) &&
              hr_model_measure_speed(engine.model, &speed, err);
    if (ok && settings->json) {
        ok = print_json(&engine, &speed, err);
    } else if (ok) {
        print_model(&engine.info);
        print_types(engine.model);
        print_plan(&engine.info);
        print_speed(&engine.info, &speed);
    }
    hr_engine_close(&engine);
    return ok;
}
