/* A request's way from its bytes to tasks, in each API. */
#include "answer.h"
#include "fuzz.h"

static hr_model *model; /* only to open pictures and clips for */

static void start(void) {
    hr_error err;
    model = hr_model_open(TESTS "/fixtures/towers/small/hf", NULL, &err);
    fuzz_check(model, err.message);
    fuzz_seed_lines("request");
}

static void run(uint8_t variant, char *data, size_t size) {
    static const hr_dialect *const apis[] = {&hr_chat_completions, &hr_completions, &hr_responses,
                                             &hr_messages};
    static const hr_server_options options = {.name = "m",
                                              .parallel = 2,
                                              .queue = 2,
                                              .max_body = 1 << 16,
                                              .sampling = HR_INIT(hr_sampling)};
    const hr_dialect *api = apis[variant % COUNT(apis)];
    hr_served served = {.options = &options,
                        .model = model,
                        .tokenizer = fuzz_dialect(variant / COUNT(apis)),
                        .vocabulary = 263,
                        .context = 2048};
    hr_refusal refusal = {0};
    json_t *body = hr_parse_object(data, size, &refusal);
    if (body) {
        hr_request request;
        hr_tasks tasks;
        hr_request_init(&request, body, &options.sampling);
        request.text_bytes = size;
        api->read(&request, body);
        fuzz_check(hr_prepare_tasks(&served, &request, &tasks) == !request.refusal.status,
                   "a request was dropped without a refusal");
        refusal = request.refusal;
        while (tasks.count)
            hr_task_destroy(tasks.list[--tasks.count]);
        hr_recipe_destroy(tasks.recipe);
        hr_request_free(&request);
        json_decref(body);
    }
    if (!refusal.status) return;
    json_t *error = api->error(&refusal);
    fuzz_check(refusal.status / 100 == 4 && error, refusal.message);
    json_decref(error);
}

const fuzz_target fuzz_request = {"request", start, run};
