/* The headrace program: finds the command, and turns its outcome into an exit status. */
#include "cli.h"
#include "terminal.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_USAGE = 2 };

static const hr_command commands[] = {
    {"run", RUN, hr_cli_run, "MODEL", "[-p TEXT | -f FILE] [flags]", "Print one reply to a prompt"},
    {"chat", CHAT, hr_cli_chat, "MODEL", "[flags]", "Hold a conversation in the terminal"},
    {"serve", SERVE, hr_cli_serve, "MODEL", "[flags]",
     "Answer the OpenAI and Anthropic APIs, and show a web page"},
    {"inspect", INSPECT, hr_cli_inspect, "MODEL", "[flags]",
     "Show geometry, types, the memory plan and the expected speed"},
    {"bench", BENCH, hr_cli_bench, "MODEL", "[flags]",
     "Time the prefill of random token ids, then greedy decode"},
    {"profile", PROFILE, hr_cli_profile, "MODEL", "-f TEXT -o FILE [flags]",
     "Rank the experts by a text's use of them, for --profile"},
    {"pack", PACK, hr_cli_pack, "MODEL", "-o MODEL.experts [flags]",
     "Copy the experts into a layout with one read for each"},
    {"eval", EVAL, hr_cli_eval, "MODEL", "(--tokens FILE | -f FILE) [flags]",
     "Measure perplexity, and the distance from a reference"},
    {"imatrix", IMATRIX, hr_cli_imatrix, "MODEL", "-f TEXT -o FILE [flags]",
     "Collect an importance matrix, as GGUF or, in FILE.dat, the old form"},
    {"prune", PRUNE, hr_cli_prune, "MODEL", "--keep N -f TEXT -o FILE [flags]",
     "Keep each layer's most useful experts"},
    {"tokenize", TOKENIZE, hr_cli_tokenize, "MODEL", "[-p TEXT | -f FILE] [flags]",
     "Print the token ids of a text"},
    {"quantize", QUANTIZE, hr_cli_quantize, "MODEL", "--type TYPE -o FILE [flags]",
     "Write the model as GGUF, in smaller types"},
    {"shrink", SHRINK, hr_cli_shrink, "MODEL", "--to SIZE -f FILE -o FILE [flags]",
     "Choose types and experts to reach a size, and say what it cost"},
    {"pull", PULL, hr_cli_pull, "ORG/REPO[:FILE]", "[flags]",
     "Download a model into the Hugging Face cache and print its path"},
};

static void print_overview(FILE *stream) {
    fputs("headrace runs mixture-of-experts language models that are bigger than memory.\n\n"
          "Usage: headrace COMMAND MODEL [flags]\n\nCommands:\n",
          stream);
    for (size_t i = 0; i < COUNT(commands); i++)
        fprintf(stream, "  %-10s%s\n", commands[i].name, commands[i].help);
    fputs("\nMODEL is a GGUF file, a Hugging Face or MLX folder, or hf:ORG/REPO[:FILE].\n"
          "'headrace COMMAND --help' lists a command's flags; --version prints the version.\n"
          "--manual man|bash|zsh|fish prints the man page or a shell's completions.\n\n"
          "Example: headrace run hf:HuggingFaceTB/SmolLM2-135M-Instruct -p 'Name a river.'\n",
          stream);
}

static const hr_command *find_command(const char *name, hr_error *err) {
    hr_spelling guess = {.word = name};
    for (size_t i = 0; i < COUNT(commands); i++) {
        if (!strcmp(name, commands[i].name)) return &commands[i];
        hr_spelling_offer(&guess, commands[i].name);
    }
    if (guess.best)
        hr_cli_set_error(err, HR_ERROR_ARGUMENT, "unknown command '%s'; did you mean '%s'?", name,
                         guess.best);
    else
        hr_cli_set_error(err, HR_ERROR_ARGUMENT, "unknown command '%s'; see 'headrace --help'",
                         name);
    return NULL;
}

static bool dispatch(char **arguments, hr_error *err) {
    const char *first = arguments[0];
    if (!strcmp(first, "--version")) {
        printf("headrace %s\n", hr_version());
        return true;
    }
    if (!strcmp(first, "--manual"))
        return hr_cli_manual(arguments[1], commands, COUNT(commands), err);
    bool help = !strcmp(first, "--help") || !strcmp(first, "-h") || !strcmp(first, "help");
    if (help && !arguments[1]) {
        print_overview(stdout);
        return true;
    }
    const hr_command *command = find_command(help ? arguments[1] : first, err);
    if (!command) return false;
    hr_settings settings;
    if (!help && !hr_flags_parse(command, arguments + 1, &settings, err)) return false;
    if (!help && !settings.help) return command->perform(&settings, err);
    hr_flags_print_help(command);
    return true;
}

/* Were a standard descriptor closed, the next file opened would receive its output. */
static void hold_standard_descriptors(void) {
    int descriptor;
    do
        descriptor = open("/dev/null", O_RDONLY);
    while (descriptor >= 0 && descriptor <= STDERR_FILENO);
    if (descriptor >= 0) close(descriptor);
}

int main(int argc, char **argv) {
    hold_standard_descriptors();
    setvbuf(stderr, NULL, _IOLBF, 0);
    hr_terminal_start();
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    hr_error err = {0};
    if (dispatch(argv + 1, &err) && hr_terminal_flush(&err)) return EXIT_SUCCESS;
    hr_terminal_note("%s", err.message);
    return err.status == HR_ERROR_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
}
