// Preloaded into every program of a watched command.
//
// Shell scripts overwrite PYTHONPATH, by which a Python is followed and gets its emulated GPU, and
// they call srun or ssh by a whole path, past the stand-ins on the PATH. This undoes both.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void keep_first(const char *name, const char *ours) {
    const char *first = getenv(ours), *now = getenv(name);
    char *both;
    if (!first || !*first) return;
    size_t length = strlen(first);
    if (!now || !*now) {
        setenv(name, first, 1);
    } else if (strncmp(now, first, length) || (now[length] && now[length] != ':')) {
        if (asprintf(&both, "%s:%s", first, now) < 0) return;
        setenv(name, both, 1);
        free(both);
    }
}

__attribute__((constructor)) static void inherit(void) {
    keep_first("PYTHONPATH", "INSPECTOR_FIRST_PYTHONPATH");
    keep_first("LD_LIBRARY_PATH", "INSPECTOR_FIRST_LD_LIBRARY_PATH");
}

// Looked up at once, because a child of vfork may not take the loader's lock.
#define NEXT(name)                                                                                 \
    static __typeof__(name) *next_##name;                                                          \
    __attribute__((constructor)) static void find_##name(void) {                                   \
        next_##name = dlsym(RTLD_NEXT, #name);                                                     \
    }
#define CALL(name, path, before, ...)                                                              \
    char buffer[PATH_MAX];                                                                         \
    if (!next_##name) find_##name();                                                               \
    path = stand_in(path, buffer);                                                                 \
    return next_##name(before, __VA_ARGS__);

static const char *stand_in(const char *path, char *buffer) {
    const char *folder = getenv("INSPECTOR_STAND_INS"), *slash = path ? strrchr(path, '/') : NULL;
    if (!path || !folder || !*folder) return path;
    const char *name = slash ? slash + 1 : path;
    if (!*name || *name == '.' || strlen(folder) + strlen(name) + 2 > PATH_MAX) return path;
    stpcpy(stpcpy(stpcpy(buffer, folder), "/"), name);
    return access(buffer, X_OK) ? path : buffer;
}

NEXT(execv) NEXT(execve) NEXT(execvp) NEXT(posix_spawn) NEXT(posix_spawnp)

int execv(const char *path, char *const words[]) { CALL(execv, path, path, words) }
int execvp(const char *path, char *const words[]) { CALL(execvp, path, path, words) }
int execve(const char *path, char *const words[], char *const variables[]) {
    CALL(execve, path, path, words, variables)
}

#define SPAWN(name)                                                                                \
    int name(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,              \
             const posix_spawnattr_t *options, char *const words[], char *const variables[]) {     \
        CALL(name, path, pid, path, actions, options, words, variables)                            \
    }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)
