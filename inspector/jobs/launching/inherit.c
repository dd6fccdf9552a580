/* Preloaded into every program of a watched command.
 *
 * Shell scripts overwrite PYTHONPATH, by which a Python is followed and gets its emulated GPU, and
 * they call srun or ssh by a whole path, past the stand-ins on the PATH. This undoes both, and hands
 * itself on to a child whose environment was replaced.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_OURS = 32 };
static char *ours[MAX_OURS + 1], *stand_ins, *self; /* as the program began */
static __typeof__(execve) *next_execve, *next_execvpe;
static __typeof__(posix_spawn) *next_spawn, *next_spawnp;

static int begins(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static char *copy_of(const char *name) { return getenv(name) ? strdup(getenv(name)) : NULL; }

static void keep_first(const char *name, const char *wanted) {
    const char *first = getenv(wanted), *now = getenv(name);
    char *both;
    if (!first || !*first) return;
    if (!now || !*now) {
        setenv(name, first, 1);
    } else if (!begins(now, first) && asprintf(&both, "%s:%s", first, now) >= 0) {
        setenv(name, both, 1);
        free(both);
    }
}

/* All that allocates is done here, because a child of vfork may not. */
__attribute__((constructor)) static void inherit(void) {
    if (next_execve) return;
    next_execve = dlsym(RTLD_NEXT, "execve"), next_execvpe = dlsym(RTLD_NEXT, "execvpe");
    next_spawn = dlsym(RTLD_NEXT, "posix_spawn"), next_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
    keep_first("PYTHONPATH", "INSPECTOR_FIRST_PYTHONPATH");
    keep_first("LD_LIBRARY_PATH", "INSPECTOR_FIRST_LD_LIBRARY_PATH");
    stand_ins = copy_of("INSPECTOR_STAND_INS"), self = copy_of("INSPECTOR_FIRST_LD_PRELOAD");
    for (char **each = environ, **next = ours; each && *each && next < ours + MAX_OURS; each++)
        if (begins(*each, "INSPECTOR_")) *next++ = strdup(*each);
}

/* A stand-in that lets a call through has emptied the variable. */
static const char *stand_in(const char *path, char *buffer) {
    const char *folder = getenv("INSPECTOR_STAND_INS") ?: stand_ins;
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (!folder || !*folder || !*name || *name == '.') return path;
    if (strlen(folder) + strlen(name) + 2 > PATH_MAX) return path;
    stpcpy(stpcpy(stpcpy(buffer, folder), "/"), name);
    return access(buffer, X_OK) ? path : buffer;
}

static size_t count(char *const *list) {
    size_t length = 0;
    while (list && list[length]) length++;
    return length;
}

static char **mended(char *const *given, char **result, char *preload) {
    const char *theirs = "", *prefix = "LD_PRELOAD=";
    char **next = result;
    int has_ours = 0;
    for (; given && *given; given++) {
        has_ours |= begins(*given, "INSPECTOR_FIRST_");
        if (self && begins(*given, prefix)) theirs = *given + strlen(prefix);
        else *next++ = *given;
    }
    for (char **each = ours; !has_ours && *each; each++) *next++ = *each;
    if (self && strlen(self) + strlen(theirs) + 16 < 2 * PATH_MAX) {
        char *end = stpcpy(stpcpy(*next++ = preload, prefix), theirs);
        if (!strstr(theirs, self)) stpcpy(stpcpy(end, *theirs ? ":" : ""), self);
    }
    *next = NULL;
    return result;
}

#define MEND(path, variables) \
    char buffer[PATH_MAX], preload[2 * PATH_MAX], *room[count(variables) + MAX_OURS + 2]; \
    inherit(); \
    path = stand_in(path, buffer), variables = mended(variables, room, preload)

int execve(const char *path, char *const words[], char *const variables[]) {
    MEND(path, variables);
    return next_execve(path, words, variables);
}

int execvpe(const char *path, char *const words[], char *const variables[]) {
    MEND(path, variables);
    return next_execvpe(path, words, variables);
}

int execv(const char *path, char *const words[]) { return execve(path, words, environ); }
int execvp(const char *path, char *const words[]) { return execvpe(path, words, environ); }

int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *options, char *const words[], char *const variables[]) {
    MEND(path, variables);
    return next_spawn(pid, path, actions, options, words, variables);
}

int posix_spawnp(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *options, char *const words[], char *const variables[]) {
    MEND(path, variables);
    return next_spawnp(pid, path, actions, options, words, variables);
}
