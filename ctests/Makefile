# Builds the C tests into target/ctests. The libraries must have been built already, with the cargo profile TEST_PROFILE.
TEST_PROFILE ?= release
OUT := ../target/ctests
# The programs find the libraries through this link, so a change of profile rebuilds nothing.
LIB := $(abspath $(OUT))/lib
$(shell mkdir -p $(OUT) && ln -sfn ../$(TEST_PROFILE) $(LIB))
CFLAGS := -std=gnu11 -O2 -g -Wall -Wextra -Wshadow -Werror -D_GNU_SOURCE -D_FORTIFY_SOURCE=2 -pthread -I../include -Iharness
OURS := -L$(LIB) -Wl,-rpath,$(LIB) -lrsock
FOLDERS := conformance stress harness
vpath %.c $(FOLDERS)
HEADERS := $(wildcard *.h harness/*.h) ../include/rsock.h
HARNESS := harness.c pattern.c runner.c
# Each file in FOLDERS that holds a CASE is part of the program `sockets`, unless it has another program of its own.
CASES := $(filter-out placement.c rogue.c manager.c,$(notdir $(shell grep -l '^CASE.[a-z]' $(FOLDERS:=/*.c))))
# These cases make only calls that the C API has too.
API_CASES := connect.c stream.c ending.c readiness.c epoll.c signals.c prefork.c rdma_options.c sequences.c datagrams.c library.c

all: $(OUT)/sockets $(OUT)/rsockets $(OUT)/route-dump $(OUT)/standalone $(OUT)/chaos $(OUT)/soak $(OUT)/rogue \
	$(OUT)/manager $(OUT)/lookup $(OUT)/route $(OUT)/forking-echo $(patsubst %.c,$(OUT)/%,$(wildcard sandbox/*.c))

$(OUT)/sandbox/%: sandbox/%.c sandbox/common.h
	mkdir -p $(@D) && $(CC) $(CFLAGS) $< -o $@

objects = $(patsubst %.c,$(OUT)/objects/%$(1).o,$(HARNESS) $(2))

$(OUT)/objects/%.o: %.c $(HEADERS) | $(OUT)/objects
	$(CC) $(CFLAGS) -c $< -o $@

$(OUT)/objects/%.api.o: %.c $(HEADERS) | $(OUT)/objects
	$(CC) $(CFLAGS) -DUSE_RSOCKETS -c $< -o $@

# Plain sockets: run bare, it checks the tests against Linux; under the preload, it checks rsock.
$(OUT)/sockets: $(call objects,,$(CASES))
	$(CC) $(CFLAGS) $^ -o $@

# The same cases through the C API, built against rdma-core's header.
$(OUT)/rsockets: $(call objects,.api,$(API_CASES) placement.c)
	$(CC) $(CFLAGS) $^ $(OURS) -o $@

# Linked with stock, so that preloading rsock swaps the implementation.
$(OUT)/route-dump: route_dump.c | $(OUT)
	$(CC) $(CFLAGS) $< -lrdmacm -o $@

$(OUT)/standalone: standalone.c ../include/rsock.h | $(OUT)
	$(CC) $(CFLAGS) -DRSOCK_STANDALONE $< $(OURS) -o $@

$(OUT)/rogue: $(call objects,,rogue.c)
	$(CC) $(CFLAGS) $^ -lrdmacm -libverbs -o $@

$(OUT)/manager: $(call objects,,manager.c)
	$(CC) $(CFLAGS) $^ $(OURS) -libverbs -o $@

$(OUT)/lookup $(OUT)/route: $(OUT)/%: ../examples/%.c ../include/rsock.h | $(OUT)
	$(CC) $(CFLAGS) $< $(OURS) -o $@

EXAMPLES := $(addprefix $(OUT)/,stream_server repoll_libevent riomap)
all: $(EXAMPLES) $(OUT)/stock-accept

$(EXAMPLES): $(OUT)/%: ../examples/%.c ../include/rsock.h | $(OUT)
	$(CC) $(CFLAGS) $< $(OURS) $(if $(findstring libevent,$@),-levent) -o $@

$(OUT)/stock-accept: stock_accept.c | $(OUT)
	$(CC) $(CFLAGS) $< -lrdmacm -o $@

all: $(OUT)/rdma-guest $(OUT)/rdma-guest.so

$(OUT)/rdma-guest: rdma_guest.c | $(OUT)
	$(CC) $(CFLAGS) -rdynamic $< -o $@

$(OUT)/rdma-guest.so: rdma_guest.c | $(OUT)
	$(CC) $(CFLAGS) -DCONSTRUCTOR -shared -fPIC $< -o $@

$(OUT)/forking-echo: forking_echo.c | $(OUT)
	$(CC) $(CFLAGS) $< -o $@

$(OUT)/chaos $(OUT)/soak: $(OUT)/%: %.c $(HEADERS) | $(OUT)
	$(CC) $(CFLAGS) $< -o $@

$(OUT) $(OUT)/objects:
	mkdir -p $@
