hr_room(text
  SOURCES added.c bpe.c encode.c load_gguf.c load_json.c load_settings.c load_templates.c split.c
          tokenizer.c unicode.c vocab.c
  USES hr_format
  PACKAGES libpcre2-8 libutf8proc libxxhash)
