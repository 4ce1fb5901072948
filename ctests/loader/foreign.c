/* A program for a C library or an architecture that the preload was not built for. */
#include <stdio.h>

int main(void)
{
    return puts("ran") < 0;
}
