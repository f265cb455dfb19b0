/* Finding a model's towers: in its own folder, in a file that the user names, or in one beside it.
 */
#include <dirent.h>
#include <string.h>

#include "runtime/model.h"

static const char *const nouns[HR_SENSES] = {"pictures", "sound"};

static bool open_tower(hr_model *model, const hr_source *source, hr_sense sense, hr_error *err) {
    hr_tower *tower = &model->towers.list[sense];
    if (!hr_tower_read_shape(source, sense, &tower->shape, err)) return false;
    if (!tower->shape.layers) return true;
    if (tower->shape.text_width != model->geometry->width)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%s is for a model of width %u, and this one's is %u; use the mmproj file "
                       "that came with it",
                       hr_source_path(source), tower->shape.text_width, model->geometry->width);
    return hr_tower_build(tower, source, source == model->source ? 0 : model->store.files, err);
}

static bool has_any(const hr_towers *towers) {
    return towers->list[HR_VISION].stages || towers->list[HR_AUDIO].stages;
}

static void close_file(hr_towers *towers) {
    for (hr_sense sense = 0; sense < HR_SENSES; sense++)
        hr_tower_free(&towers->list[sense]);
    hr_source_close(towers->source);
    towers->source = NULL;
}

static bool open_file(hr_model *model, const char *path, hr_error *err) {
    hr_towers *towers = &model->towers;
    if ((towers->source = hr_source_open_packed(path, "off", err)) &&
        open_tower(model, towers->source, HR_VISION, err) &&
        open_tower(model, towers->source, HR_AUDIO, err) &&
        (has_any(towers) ||
         hr_fail(err, HR_ERROR_UNSUPPORTED,
                 "%s holds no tower of Gemma 4; give --mmproj the file that came with the model",
                 path)))
        return true;
    close_file(towers);
    return false;
}

static int is_mmproj(const struct dirent *entry) {
    const char *ending = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && strcasestr(entry->d_name, "mmproj") && ending &&
           strcmp(ending, ".gguf") == 0;
}

/* Text needs none of these files, so a fault in one is kept until it matters. */
static bool try_file(void *user, const char *path) {
    hr_model *model = user;
    hr_error *absence = model->towers.absence;
    if (open_file(model, path, absence)) return true;
    absence[HR_AUDIO] = *absence;
    return false;
}

static void look_around(hr_model *model) {
    hr_towers *towers = &model->towers;
    if (hr_source_format(model->source) == HR_FORMAT_GGUF) {
        if (hr_look_beside(model->source, is_mmproj, try_file, model))
            memset(towers->absence, 0, sizeof towers->absence);
        return;
    }
    for (hr_sense sense = 0; sense < HR_SENSES; sense++)
        if (!open_tower(model, model->source, sense, &towers->absence[sense]))
            hr_tower_free(&towers->list[sense]);
}

static void explain_absence(hr_model *model, bool off, hr_sense sense) {
    hr_towers *towers = &model->towers;
    bool lacks_file = hr_source_format(model->source) == HR_FORMAT_GGUF && !towers->source &&
                      model->network.family == &hr_gemma4_family;
    if (!towers->list[sense].stages && towers->absence[sense].status == HR_OK)
        hr_set_error(&towers->absence[sense], HR_ERROR_UNSUPPORTED, "the model cannot take %s: %s",
                     nouns[sense],
                     off               ? "--mmproj is off"
                     : lacks_file      ? "put its mmproj file beside it, or name that with --mmproj"
                     : has_any(towers) ? "it has no tower for that; use Gemma 4 E2B or E4B"
                                       : "it is a text-only model; use Gemma 4");
}

static bool find_markers(const hr_tokenizer *tokenizer, hr_sense sense, hr_markers *markers,
                         hr_error *err) {
    static const char *const spellings[HR_SENSES] = {"<|image><|image|><image|>",
                                                     "<|audio><|audio|><audio|>"};
    const char *text = spellings[sense];
    hr_token *tokens;
    size_t count;
    if (!hr_encode(tokenizer, text, strlen(text), HR_ENCODE_CONTROL, &tokens, &count, err))
        return false;
    if (count == 3) *markers = (hr_markers){tokens[0], tokens[1], tokens[2]};
    hr_free(tokens);
    return true;
}

/* No GGUF key says which models see a picture both ways: those without per-layer embeddings do. */
static bool find_rules(hr_model *model, hr_error *err) {
    hr_media_rules *rules = &model->towers.rules;
    *rules = (hr_media_rules){.markers = {{255999, 258880, 258882}, {256000, 258881, 258883}},
                              .two_way = !model->geometry->layer_input_width};
    for (hr_sense sense = 0; model->tokenizer && sense < HR_SENSES; sense++)
        if (!find_markers(model->tokenizer, sense, &rules->markers[sense], err)) return false;
    if (!hr_read_media_rules(model->source, rules, err)) return false;
    rules->two_way &= hr_towers_have(&model->towers, HR_VISION, NULL);
    return (uint32_t)rules->padding < model->geometry->vocabulary ||
           hr_fail(err, HR_ERROR_FORMAT, "%s: pad_token_id is outside the vocabulary",
                   hr_source_path(model->source));
}

bool hr_towers_open(hr_model *model, const char *path, hr_error *err) {
    hr_towers *towers = &model->towers;
    bool off = path && strcasecmp(path, "off") == 0;
    bool able = model->network.family == &hr_gemma4_family;
    if (path && !off && !able)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "only Gemma 4 takes pictures and sound, and %s is a %s model; drop --mmproj",
                       hr_source_path(model->source), model->geometry->architecture);
    if (path && !off && !open_file(model, path, err)) return false;
    if (!path && able) look_around(model);
    for (hr_sense sense = 0; sense < HR_SENSES; sense++)
        explain_absence(model, off, sense);
    if (!has_any(towers)) return true;

    const hr_tower_shape *vision = &towers->list[HR_VISION].shape;
    model->media = (hr_media_settings){.patch = vision->patch,
                                       .pool = vision->pool,
                                       .image_tokens = vision->budget,
                                       .mel_bins = towers->list[HR_AUDIO].shape.mel_bins};
    for (hr_tower *tower = towers->list; tower < towers->list + HR_SENSES; tower++)
        for (uint32_t stage = 0; model->backend->card && stage < hr_tower_stages(tower); stage++)
            hr_prefer_card(&tower->stages[stage]);
    model->store.shed = hr_towers_shed;
    model->store.shed_user = model;
    uint32_t first_file;
    return (!towers->source ||
            hr_store_add_files(&model->store, towers->source, &first_file, err)) &&
           find_rules(model, err);
}

void hr_towers_close(hr_model *model) {
    while (model->store.shed && hr_towers_shed(model, true))
        ;
    close_file(&model->towers);
}

bool hr_towers_have(const hr_towers *towers, hr_sense sense, hr_error *err) {
    if (!towers->list[sense].stages && err) *err = towers->absence[sense];
    return towers->list[sense].stages;
}

uint64_t hr_towers_file_bytes(const hr_towers *towers) {
    uint64_t bytes = 0;
    for (const hr_tower *tower = towers->list; tower < towers->list + HR_SENSES; tower++)
        for (uint32_t stage = 0; stage < hr_tower_stages(tower); stage++)
            bytes += hr_weights_file_bytes(&tower->stages[stage]);
    return bytes;
}
