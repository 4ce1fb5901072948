# Builds the C tests into target/ctests. The libraries must be in target/release already.
OUT := ../target/ctests
LIB := $(abspath ../target/release)
CFLAGS := -std=gnu11 -O2 -g -Wall -Wextra -Wshadow -Werror -D_GNU_SOURCE -D_FORTIFY_SOURCE=2 -pthread -I../include
BOTH := harness.c connect.c stream.c ending.c readiness.c epoll.c signals.c prefork.c rdma_options.c sequences.c datagrams.c
OURS := -L$(LIB) -Wl,-rpath,$(LIB) -lrsock

all: $(OUT)/sockets $(OUT)/rsockets $(OUT)/route-dump $(OUT)/standalone $(OUT)/chaos $(OUT)/soak $(OUT)/rogue \
	$(OUT)/manager $(OUT)/lookup $(OUT)/route $(OUT)/forking-echo

# Plain sockets: run bare, it checks the tests against Linux; under the preload, it checks rsock.
$(OUT)/sockets: $(BOTH) descriptors.c fallback.c children.c exposure.c lanes.c strangers.c odd_calls.c scenarios.c sdp.c harness.h | $(OUT)
	$(CC) $(CFLAGS) $(filter %.c,$^) -o $@

# The same cases through the C API, built against rdma-core's header.
$(OUT)/rsockets: $(BOTH) placement.c harness.h ../include/rsock.h | $(OUT)
	$(CC) $(CFLAGS) -DUSE_RSOCKETS $(filter %.c,$^) $(OURS) -o $@

# Linked with stock, so that preloading rsock swaps the implementation.
$(OUT)/route-dump: route_dump.c | $(OUT)
	$(CC) $(CFLAGS) $< -lrdmacm -o $@

$(OUT)/standalone: standalone.c ../include/rsock.h | $(OUT)
	$(CC) $(CFLAGS) -DRSOCK_STANDALONE $< $(OURS) -o $@

$(OUT)/rogue: harness.c rogue.c harness.h | $(OUT)
	$(CC) $(CFLAGS) $(filter %.c,$^) -lrdmacm -libverbs -o $@

$(OUT)/manager: harness.c manager.c harness.h ../include/rsock.h | $(OUT)
	$(CC) $(CFLAGS) $(filter %.c,$^) $(OURS) -libverbs -o $@

$(OUT)/lookup $(OUT)/route: $(OUT)/%: ../examples/%.c ../include/rsock.h | $(OUT)
	$(CC) $(CFLAGS) $< $(OURS) -o $@

$(OUT)/forking-echo: forking_echo.c | $(OUT)
	$(CC) $(CFLAGS) $< -o $@

$(OUT)/chaos $(OUT)/soak: $(OUT)/%: %.c | $(OUT)
	$(CC) $(CFLAGS) $< -o $@

$(OUT):
	mkdir -p $@
