/* CUDA_VISIBLE_DEVICES, as the driver reads it. The emulated GPUs are the first that it lists. */
#pragma once
#include <stdlib.h>
#include <string.h>

/* The entry for a GPU of this process, or NULL if the list ends before it. It ends at a comma. */
static inline const char *listed_as(int ordinal) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    for (; entry; ordinal--) {
        entry += strspn(entry, " +");
        int is_valid = (*entry >= '0' && *entry <= '9') || !strncmp(entry, "GPU-", 4) || !strncmp(entry, "MIG-", 4);
        if (!is_valid) return NULL;
        if (!ordinal) return entry;
        if ((entry = strchr(entry, ','))) entry++;
    }
    return NULL;
}

/* How many of so many GPUs the process sees. */
static inline int visible_among(int count) {
    if (!getenv("CUDA_VISIBLE_DEVICES")) return count;
    int visible = 0;
    while (visible < count && listed_as(visible)) visible++;
    return visible;
}
