/* TEST_TIME_SCALE multiplies every limit on how long a test waits. A slow or busy machine may need more than 1. */
#pragma once

#include <stdlib.h>

static inline int scaled(int limit)
{
    const char *text = getenv("TEST_TIME_SCALE");
    double scale = text ? atof(text) : 1;
    return scale > 0 ? limit * scale + 0.999 : limit;
}
