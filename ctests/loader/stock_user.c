/* A plug-in that is linked with rdma-core's librdmacm. */
#include <rdma/rsocket.h>

void *linked_rsocket(void)
{
    return rsocket;
}
