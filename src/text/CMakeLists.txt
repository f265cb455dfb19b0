hr_room(text
  SOURCES adapt.c
          added.c boundaries.c bpe.c chat.c encode.c load_gguf.c load_json.c load_settings.c load_templates.c
          save_gguf.c split.c tokenizer.c unicode.c vocab.c
          jinja/builtins.c jinja/eval.c jinja/filters.c jinja/jinja.c jinja/lexer.c jinja/methods.c
          jinja/operators.c jinja/parser.c jinja/print.c jinja/tests.c jinja/text.c jinja/value.c
          jinja/vm.c
          grammar/compile.c grammar/form.c grammar/grammar.c grammar/keywords.c grammar/lexicon.c
          grammar/matcher.c grammar/number.c grammar/program.c grammar/spelling.c
          reply/call.c reply/dialect.c reply/options.c reply/prose.c reply/reply.c
          reply/schema.c reply/value.c
  USES hr_format
  PACKAGES libpcre2-8 libutf8proc libxxhash)
