/* The man page and the shells' completions, printed from the tables of commands and flags. */
#include "cli.h"

#include <stdio.h>
#include <string.h>

#define EACH_COMMAND(c) for (const hr_command *(c) = commands; (c) < commands + count; (c)++)
#define EACH_FLAG(f, bits) for (hr_flag_help f = {0}; hr_flags_next(bits, &(f));)

typedef void print_fn(const hr_command *commands, size_t count);

/* Prints text with each of the characters `from` replaced by the string at its place in `to`. */
static void put(const char *text, const char *from, const char *const *to) {
    for (; *text; text++) {
        const char *found = strchr(from, *text);
        found ? fputs(to[found - from], stdout) : putchar(*text);
    }
}

/* "auto|cpu" lists all the values that there are, and "FILE|off" does not. */
static bool has_choices(const hr_flag_help *f) {
    return strchr(f->value, '|') && !f->value[strcspn(f->value, "ABCDEFGHIJKLMNOPQRSTUVWXYZ")];
}

static void put_choices(const hr_flag_help *f) {
    put(f->value, "|", (const char *[]){" "});
}

/* ---- man ----------------------------------------------------------------------------------- */

static void roff(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    put(text, "-\\'", (const char *[]){"\\-", "\\e", "\\(aq"});
    fputs(after, stdout);
}

static void print_man_flag(const hr_flag_help *f, const hr_command *commands, size_t count) {
    if (f->heading) roff(".SS ", f->heading, "\n");
    puts(".TP");
    if (f->letter) printf("\\fB\\-%c\\fR, ", f->letter);
    roff("\\fB", f->name, "\\fR");
    if (*f->value) roff(" \\fI", f->value, "\\fR");
    roff("\n\\&", f->help, "\n.br\n");
    const char *gap = "For: ";
    EACH_COMMAND (c) {
        if (!(f->commands & c->bit)) continue;
        roff(gap, c->name, "");
        gap = ", ";
    }
    puts(".");
}

static void print_man(const hr_command *commands, size_t count) {
    printf(".TH HEADRACE 1 \"\" \"headrace %s\"\n.nh\n.ad l\n", hr_version());
    puts(".SH NAME\nheadrace \\- run mixture-of-experts language models bigger than memory\n"
         ".SH SYNOPSIS\n\\fBheadrace\\fR \\fICOMMAND MODEL\\fR [\\fIflags\\fR]\n"
         ".SH DESCRIPTION\n"
         "\\fIMODEL\\fR is a GGUF file, a Hugging Face or MLX folder, or hf:ORG/REPO[:FILE].\n"
         "Results go to stdout, and progress and notes to stderr.\n"
         "A \\fISIZE\\fR such as 512M or 6.5G is in powers of 1024.\n"
         ".SH COMMANDS");
    EACH_COMMAND (c) {
        roff(".TP\n\\fB", c->name, "\\fR ");
        roff("", c->operand, " ");
        roff("", c->synopsis, "\n");
        roff("\\&", c->help, ".\n");
    }
    puts(".SH OPTIONS");
    EACH_FLAG (f, ~0U)
        print_man_flag(&f, commands, count);
    puts(".SH EXIT STATUS\n0 for success, 1 for a failure, and 2 for wrong usage.\n"
         ".SH SEE ALSO\nThe whole manual is in share/doc/headrace.");
}

/* ---- Shells -------------------------------------------------------------------------------- */

static void print_bash(const hr_command *commands, size_t count) {
    fputs("_headrace() {\n    local word=${COMP_WORDS[COMP_CWORD]} words=\n"
          "    case $COMP_CWORD/${COMP_WORDS[1]}/${COMP_WORDS[COMP_CWORD - 1]}/$word in\n"
          "    1/*) words='--help --version",
          stdout);
    EACH_COMMAND (c)
        printf(" %s", c->name);
    puts("' ;;");
    EACH_FLAG (f, ~0U) {
        if (!has_choices(&f)) continue;
        printf("    */%s/*) words='", f.name);
        put_choices(&f);
        puts("' ;;");
    }
    EACH_COMMAND (c) {
        printf("    */%s/*/-*) words='", c->name);
        EACH_FLAG (f, c->bit)
            printf(" %s", f.name);
        puts("' ;;");
    }
    puts("    esac\n    COMPREPLY=($(compgen -W \"$words\" -- \"$word\"))\n}\n"
         "complete -o default -F _headrace headrace");
}

static void zsh(const char *text) {
    put(text, "'[]:", (const char *[]){"'\\''", "\\[", "\\]", "\\:"});
}

static void print_zsh_flag(const hr_flag_help *f) {
    if (f->letter)
        printf(" \\\n    {-%c,%s}'[", f->letter, f->name);
    else
        printf(" \\\n    '%s[", f->name);
    zsh(f->help);
    putchar(']');
    if (has_choices(f)) {
        fputs(":value:(", stdout);
        put_choices(f);
        putchar(')');
    } else if (*f->value) {
        printf(":%s:_files", f->value);
    }
    putchar('\'');
}

static void print_zsh(const hr_command *commands, size_t count) {
    puts("#compdef headrace\nif (( CURRENT == 2 )); then\n    local -a names=(");
    EACH_COMMAND (c) {
        printf("    '%s:", c->name);
        zsh(c->help);
        puts("'");
    }
    puts("    )\n    _describe command names\n    return\nfi\n"
         "shift words\n(( CURRENT-- ))\ncase $words[1] in");
    EACH_COMMAND (c) {
        printf("%s) _arguments '1:model:_files'", c->name);
        EACH_FLAG (f, c->bit)
            print_zsh_flag(&f);
        puts(" ;;");
    }
    puts("esac");
}

static void fish_help(const char *text) {
    fputs(" -d '", stdout);
    put(text, "'\\", (const char *[]){"\\'", "\\\\"});
    puts("'");
}

static void print_fish_flag(const hr_flag_help *f, const hr_command *commands, size_t count) {
    fputs("complete -c headrace -n '__fish_seen_subcommand_from", stdout);
    EACH_COMMAND (c) {
        if (f->commands & c->bit) printf(" %s", c->name);
    }
    printf("' -l %s%s", f->name + 2, *f->value ? " -r" : "");
    if (f->letter) printf(" -s %c", f->letter);
    if (has_choices(f)) {
        fputs(" -f -a '", stdout);
        put_choices(f);
        putchar('\'');
    }
    fish_help(f->help);
}

static void print_fish(const hr_command *commands, size_t count) {
    EACH_COMMAND (c) {
        printf("complete -c headrace -n __fish_use_subcommand -f -a %s", c->name);
        fish_help(c->help);
    }
    EACH_FLAG (f, ~0U)
        print_fish_flag(&f, commands, count);
}

bool hr_cli_manual(const char *form, const hr_command *commands, size_t count, hr_error *err) {
    static const struct {
        const char *name;
        print_fn *print;
    } forms[] = {
        {"man", print_man}, {"bash", print_bash}, {"zsh", print_zsh}, {"fish", print_fish}};
    for (size_t i = 0; form && i < COUNT(forms); i++) {
        if (strcmp(form, forms[i].name) != 0) continue;
        forms[i].print(commands, count);
        return true;
    }
    return fail_usage(err, "--manual takes man, bash, zsh or fish");
}
