/* A program's own library. `bypasses` is linked with it, and `symbols` loads it as a plug-in. */
#include "busy.h"

/* These have nothing to do with sockets. */
int rread(int record)
{
    return record + 42;
}

int rclose(int record)
{
    return record + 43;
}

long rcmd(long job)
{
    return job << 40;
}

bool reaches_own_functions(void)
{
    return rread(900) == 942 && rclose(900) == 943;
}

bool echoes_in_library(int fd)
{
    return echoes(fd);
}

/* The program sets this to what the library does last. */
void (*last_words)(void);

static void say_last_words(void)
{
    if (last_words)
        last_words();
}

/* This constructor runs before the preload's, and so its handler runs after any that the preload's could register. */
__attribute__((constructor)) static void on_load(void)
{
    CHECK(!at_quick_exit(say_last_words));
}

__attribute__((destructor)) static void on_unload(void)
{
    say_last_words();
}
