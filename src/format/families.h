/* Private to this room: what is known of each family's files. All of it is data, in families.c. */
#ifndef HR_FORMAT_FAMILIES_H
#define HR_FORMAT_FAMILIES_H

#include "format/catalogue.h"

typedef enum hr_trait {
    HR_HAS_DENSE_FFN = 1 << 0,
    HR_HAS_EXPERTS = 1 << 1,
    HR_HAS_SHARED_EXPERT = 1 << 2,
    HR_HAS_DELTA = 1 << 3,
    HR_HAS_QK_NORM = 1 << 4,
    HR_HAS_MULTIPLIERS = 1 << 5,   /* of the embedding, the scores, the branches and the logits */
    HR_HAS_OFFSET_NORMS = 1 << 6,  /* transformers multiplies by 1 + w */
    HR_HAS_ADJACENT_GGUF = 1 << 7, /* the converter reorders q and k for RoPE on adjacent pairs */
    HR_HAS_TOPK_SWITCH = 1 << 8,   /* config.json says whether the router renormalises */
    HR_HAS_STREAMS = 1 << 12, /* hyper-connections for norms, sparse attention, perhaps n-grams */
    HR_HAS_POST_NORMS = 1 << 16, /* Gemma's layers, whose settings gemma.c reads */
    HR_HAS_TARGET = 1 << 17,     /* it drafts for another model, and cannot run alone */
} hr_trait;

typedef struct hr_family {
    const char *architecture; /* in GGUF */
    const char *model_type;   /* in config.json, where "_text" may follow */
    unsigned traits;
    /* What transformers assumes where config.json is silent. */
    uint32_t context, head_size; /* a head size of 0 is width / heads */
    float rope_share;
} hr_family;

typedef enum hr_role {
    HR_ROLE_PLAIN,
    HR_ROLE_NORM,        /* subject to HR_HAS_OFFSET_NORMS */
    HR_ROLE_LOG_DECAY,   /* folders hold its logarithm, less the sign */
    HR_ROLE_HEAD,        /* lies outside the trunk's prefix */
    HR_ROLE_ONE_EXPERT,  /* '#' in the name is the expert's number */
    HR_ROLE_STACK,       /* [experts, rows, cols] */
    HR_ROLE_FIRST_HALF,  /* [experts, 2 * rows, cols] */
    HR_ROLE_SECOND_HALF, /* the same */
    HR_ROLE_TOP,         /* a matrix that may have another below it */
    HR_ROLE_BOTTOM,      /* that other */
} hr_role;

/* One way to store a tensor. The first row that a file has counts. ".weight" may follow a name. */
typedef struct hr_naming {
    const char *name;
    const char *gguf, *folder; /* NULL if that kind of file never stores it this way */
    unsigned needs;            /* traits */
    hr_role role;
    unsigned unless; /* traits that rule it out */
} hr_naming;

/* Each table ends with a row of zeros. */
extern const hr_family hr_families[];
extern const hr_naming hr_namings[];

#endif
