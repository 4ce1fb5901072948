/* Loads the rsocket API by name, as databases and JDKs do, and prints the file that each function comes from. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static void print_file(void *function)
{
    Dl_info info;
    const char *name = dladdr(function, &info) ? strrchr(info.dli_fname, '/') + 1 : "nothing";
    printf("%.*s ", (int)strcspn(name, "."), name);
}

int main(void)
{
    void *library = dlopen("librdmacm.so.1", RTLD_NOW);
    print_file(dlsym(library, "rsocket"));
    print_file(dlsym(library, "riowrite"));
    print_file(dlvsym(library, "rpoll", "RDMACM_1.0"));
    print_file(dlsym(library, "rdma_connect"));
    print_file(dlsym(library, "ibv_reg_mr"));
    print_file(dlsym(dlopen("libm.so.6", RTLD_NOW), "rsocket"));
    return !dlerror();
}
